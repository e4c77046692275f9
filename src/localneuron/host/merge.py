"""Join the graphs of the cores in one process into one graph, in which a collective is plain arithmetic.

Each core's share is still computed by itself, and summed as the device sums it. What every core would
compute alike is then equal node for node, and so is computed once.
"""

import functools
from collections.abc import Generator, Sequence
from typing import Any

from localneuron.errors import DeviceError
from localneuron.graph import ops
from localneuron.graph.collectives import group_of
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import attribute_to
from localneuron.graph.types import is_narrow_float

_SAME_EVERYWHERE = "Let every rank run the same collectives, in the same order."

# Stops at each collective, and is sent its results. Ends with the graph's outputs.
_Walk = Generator[Node, list[Node], list[Node]]


def _walk(graph: Graph, arguments: Sequence[Node]) -> _Walk:
    new: dict[Node, Any] = dict(zip(graph.inputs, arguments, strict=True))
    for node in graph.nodes:
        if node.op == "result":
            new[node] = new[node.operands[0]][node.attrs["index"]]
            continue
        copy = node.clone([new[x] for x in node.operands])
        results = (yield copy) if node.op in ops.COLLECTIVES else copy.results()
        new[node] = results if node.is_tuple else results[0]
    return [new[node] for node in graph.outputs]


@functools.lru_cache(maxsize=1)
def _combined(combiner: str, terms: tuple[Node, ...]) -> Node:
    dtype = terms[0].dtype
    wide = [ops.convert(x, "f32") if is_narrow_float(dtype) else x for x in terms]
    return ops.convert(functools.reduce(functools.partial(ops.binary, combiner), wide), dtype)


def _part(x: Node, dim: int, index: int, count: int) -> Node:
    size = x.shape[dim] // count
    return ops.slice_dim(x, dim, index * size, (index + 1) * size)


def _result(calls: Sequence[Node], rank: int, position: int) -> Node:
    node, group = calls[rank], group_of(calls[rank], rank, len(calls))
    brought, attrs = tuple(calls[each].operands[position] for each in group), node.attrs
    match node.op:
        case "all_reduce":
            return _combined(attrs["combiner"], brought)
        case "reduce_scatter":
            whole = _combined(attrs["combiner"], brought)
            return _part(whole, attrs["scatter_dimension"], group.index(rank), len(group))
        case "all_gather":
            return ops.concatenate(brought, attrs["all_gather_dim"])
        case "all_to_all":
            parts = [_part(x, attrs["split_dimension"], group.index(rank), len(group)) for x in brought]
            return ops.concatenate(parts, attrs["concat_dimension"])
        case "collective_broadcast":
            return brought[0]
    sources = (calls[source].operands[0] for source, target in attrs["source_target_pairs"] if target == rank)
    return next(sources, ops.full_like(node.operands[0], 0))


def _check_alike(graphs: Sequence[Graph]) -> None:
    """Raise unless all ranks run the same collectives in the same order."""
    first, *others = ([node for node in graph.nodes if node.op in ops.COLLECTIVES] for graph in graphs)
    for rank, calls in enumerate(others, 1):
        if len(calls) != len(first):
            raise DeviceError(
                f"mismatching number of cc ops, expected {len(first)} received {len(calls)}",
                cause=f"the graphs of ranks 0 and {rank} hold different numbers of collectives",
                fix=_SAME_EVERYWHERE,
            )
        for ours, theirs in zip(first, calls, strict=True):
            if (ours.op, ours.type) != (theirs.op, theirs.type):
                raise DeviceError(
                    "The ranks meet in collectives that differ",
                    cause=f"rank 0 has {ours} where rank {rank} has {theirs}",
                    fix=_SAME_EVERYWHERE,
                    source=theirs.source,
                )
    for node in first:
        if (highest := max(map(max, node.attrs.get("replica_groups") or [[0]]))) >= len(graphs):
            raise DeviceError(
                f"A collective names rank {highest}, but the model has {len(graphs)}",
                cause="it was compiled for another tensor-parallel degree",
                source=node.source,
            )


def merge(graphs: Sequence[Graph], arguments: Sequence[Sequence[Node]]) -> list[list[Node]]:
    """Return each rank's outputs, given its graph and its arguments."""
    _check_alike(graphs)
    walks = [_walk(*each) for each in zip(graphs, arguments, strict=True)]
    answers: list[Any] = [None] * len(walks)
    while True:
        calls, outputs = [], []
        for walk, answer in zip(walks, answers, strict=True):
            try:
                calls.append(walk.send(answer))
            except StopIteration as end:
                outputs.append(end.value)
        if outputs:
            _combined.cache_clear()
            return outputs
        by_position = [
            [_result(calls, r, i) for r in range(len(calls))] for i in range(len(calls[0].operands))
        ]
        answers = [list(results) for results in zip(*by_position, strict=True)]
        for call, results in zip(calls, answers, strict=True):
            attribute_to(call.source, results)
