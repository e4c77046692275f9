"""Collectives in hand-written HLO."""

from collections.abc import Callable, Sequence
from typing import Any

from localneuron.frontends.torch.lazy import live
from localneuron.frontends.torch.lazy.tensor import read, wrap
from localneuron.frontends.torch.xla import world
from localneuron.frontends.torch.xla.builder.computations import Computation, Value
from localneuron.frontends.torch.xla.distributed import collectives
from localneuron.graph import collectives as nodes
from localneuron.graph import reader
from localneuron.graph.collectives import Groups
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType


def _groups(replica_groups: Groups, count: int = 0) -> Groups:
    """No groups mean all ranks. In a trace, only the declared type tells that there are `count` of them."""
    if live.state.is_tracking:
        return world.mesh(replica_groups or None)
    return replica_groups or ([range(count)] if count else [])


def _combiner(to_apply: Computation) -> str:
    if (combiner := reader.combiner_of(to_apply.graph)) in (None, "replace"):
        raise ValueError("to_apply must be one Add, Multiply, Maximum, Minimum, And or Or of its parameters")
    return str(combiner)


def _exchanged(out: Any, operands: Sequence[Node], groups: Groups, build: Callable[[Node], Node]) -> Value:
    is_alone = groups and all(len(group) == 1 for group in groups)
    results = [x if is_alone else collectives.exchanged(build, x) for x in operands]
    return results[0] if isinstance(out, TensorType) and len(results) == 1 else tuple(results)


def _first(out: Any) -> TensorType:
    return out if isinstance(out, TensorType) else out[0]


def _check_division(operands: Sequence[Node], dim: int, groups: Groups) -> None:
    if any(x.shape[dim] % len(group) for x in operands for group in groups):
        raise ValueError(f"dimension {dim} does not divide among {len(groups[0])} ranks")


def _all_reduce(out: Any, *operands: Node, to_apply: Computation, replica_groups: Groups = ()) -> Value:
    groups, combiner = _groups(replica_groups), _combiner(to_apply)
    return _exchanged(out, operands, groups, lambda x: nodes.all_reduce(combiner, [x], groups))


def _all_gather(out: Any, *operands: Node, dimensions: Sequence[int], replica_groups: Groups = ()) -> Value:
    (dim,) = dimensions
    groups = _groups(replica_groups, _first(out).shape[dim] // operands[0].shape[dim])
    return _exchanged(out, operands, groups, lambda x: nodes.all_gather([x], dim, groups))


def _reduce_scatter(
    out: Any, *operands: Node, dimensions: Sequence[int], to_apply: Computation, replica_groups: Groups = ()
) -> Value:
    (dim,), combiner = dimensions, _combiner(to_apply)
    groups = _groups(replica_groups, operands[0].shape[dim] // _first(out).shape[dim])
    _check_division(operands, dim, groups)
    return _exchanged(out, operands, groups, lambda x: nodes.reduce_scatter(combiner, x, dim, groups))


def _all_to_all(out: Any, x: Node, dimensions: Sequence[int], replica_groups: Groups = ()) -> Value:
    (dim,), groups = dimensions, _groups(replica_groups)
    if not groups:
        raise ValueError("in a trace, it needs replica_groups")
    _check_division([x], dim, groups)
    return _exchanged(out, [x], groups, lambda x: nodes.all_to_all(x, dim, dim, groups))


def _broadcast(out: Any, x: Node, replica_groups: Groups = ()) -> Value:
    groups = _groups(replica_groups)
    return _exchanged(out, [x], groups, lambda x: nodes.broadcast(x, groups))


def _permute(out: Any, x: Node, source_target_pairs: Sequence[Any]) -> Node:
    pairs = [
        (pair.get("source", 0), pair.get("target", 0)) if isinstance(pair, dict) else pair
        for pair in source_target_pairs
    ]
    if live.state.is_tracking:
        return read(collectives.collective_permute(wrap(x), pairs))
    return nodes.permute(x, pairs)


INSTRUCTIONS: dict[str, Callable[..., Value]] = {
    "AllGather": _all_gather,
    "AllReduce": _all_reduce,
    "AllToAll": _all_to_all,
    "CollectiveBroadcast": _broadcast,
    "CollectivePermute": _permute,
    "ReduceScatter": _reduce_scatter,
}
