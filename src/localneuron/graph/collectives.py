"""Build the nodes that exchange data between ranks.

`groups` divides the ranks, and each rank acts within the group that holds it. A graph's collectives run in
program order, on which the ranks must agree, so no pass may merge, move or precompute one.
"""

from collections.abc import Sequence
from typing import Any

from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType

Groups = Sequence[Sequence[int]]


def _nested(rows: Groups) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, rows))


def _node(
    op: str, operands: Sequence[Node], types: Sequence[TensorType], groups: Groups, **attrs: Any
) -> Node:
    type = types[0] if len(types) == 1 else tuple(types)
    return Node(op, operands, type, {**attrs, "replica_groups": _nested(groups)})


def _resized(type: TensorType, dim: int, times: int = 1, parts: int = 1) -> TensorType:
    shape = tuple(size * times // parts if d == dim else size for d, size in enumerate(type.shape))
    return type._replace(shape=shape)


def all_reduce(combiner: str, operands: Sequence[Node], groups: Groups) -> Node:
    """Reduce each operand over its group. The operands must have one element type."""
    return _node("all_reduce", operands, [x.type for x in operands], groups, combiner=combiner)


def all_gather(operands: Sequence[Node], dim: int, groups: Groups) -> Node:
    types = [_resized(x.type, dim, times=len(groups[0])) for x in operands]
    return _node("all_gather", operands, types, groups, all_gather_dim=dim)


def reduce_scatter(combiner: str, x: Node, dim: int, groups: Groups) -> Node:
    type = _resized(x.type, dim, parts=len(groups[0]))
    return _node("reduce_scatter", [x], [type], groups, combiner=combiner, scatter_dimension=dim)


def all_to_all(x: Node, split: int, concat: int, groups: Groups) -> Node:
    count = len(groups[0])
    type = _resized(_resized(x.type, split, parts=count), concat, times=count)
    attrs = {"split_dimension": split, "concat_dimension": concat, "split_count": count}
    return _node("all_to_all", [x], [type], groups, **attrs)


def broadcast(x: Node, groups: Groups) -> Node:
    """Broadcast `x` from the first rank of each group."""
    return _node("collective_broadcast", [x], [x.type], groups)


def permute(x: Node, pairs: Groups) -> Node:
    """Send `x` along each (source, target) pair. A rank that is no pair's target gets zeros."""
    return Node("collective_permute", [x], x.type, {"source_target_pairs": _nested(pairs)})


def group_of(node: Node, rank: int, world_size: int) -> tuple[int, ...]:
    """The ranks that take part with `rank`, in the group's own order."""
    groups = node.attrs.get("replica_groups") or [tuple(range(world_size))]
    return next((group for group in groups if rank in group), (rank,))


def in_types(node: Node, dtype: str, operands: Sequence[Node]) -> Node:
    """Copy a collective onto `operands`, whose element type is `dtype`."""
    types = tuple(type._replace(dtype=dtype) for type in node.result_types)
    return node.clone(operands, types if node.is_tuple else types[0])
