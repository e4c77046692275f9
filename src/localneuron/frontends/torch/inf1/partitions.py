"""Split a model into Inf1 sub-graphs and CPU partitions, and enable dynamic batching on the sub-graphs."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from localneuron import differences
from localneuron.compiler.inf1.segments import segments
from localneuron.frontends.torch.inference.operator_graph import OpCall, OperatorGraph, Value
from localneuron.frontends.torch.inference.partitions import Partition, aliasing_ops, connect
from localneuron.frontends.torch.tracing.operators import bindings_in

differences.Matched(
    "Operators on sizes are not counted, and results that no input changes are constants.", "inferred"
)


class Limits(NamedTuple):
    minimum_segment_size: int
    single_fusion_ratio_threshold: float


def split_graph(
    graph: OperatorGraph, variables: set[Value], reasons: dict[OpCall, str], limits: Limits
) -> list[Partition]:
    """Partition the graph. `reasons` says why operators stay on the CPU, and this adds to it.

    An operator with a constant result is folded into the device's sub-graphs. It is in a partition only if
    the CPU needs its result.
    """
    needs = _dependencies(graph)
    varying = {op for op in graph.ops if graph.written[op] or not variables.isdisjoint(op.outputs)}
    returned = set(graph.returned_values())
    while True:
        on_device = varying - reasons.keys()
        on_cpu = varying - on_device
        for op in reversed(graph.ops):
            if op in on_cpu or (op not in varying and not returned.isdisjoint(op.outputs)):
                on_cpu.update([op], needs[op] - varying)
        live = replace(graph, ops=[op for op in graph.ops if op in on_device or op in on_cpu])
        partitions = [
            Partition(*run) for run in segments(live.ops, needs.__getitem__, on_device.__contains__)
        ]
        sharers = [op for op in aliasing_ops(live, partitions) if op in on_device]
        moved = dict.fromkeys(sharers, "it shares memory that another partition writes or reads")
        if not (moved := moved or _not_worth_compiling(partitions, len(varying), limits)):
            return connect(live, partitions)
        reasons.update(moved)


def _dependencies(graph: OperatorGraph) -> dict[OpCall, set[OpCall]]:
    """Map each operator to those that must run first. Accesses to overwritten memory keep their order."""
    producers = {x: op for op in graph.ops for x in op.outputs}
    overwritten = graph.overwritten_storages()
    last: dict[Any, OpCall] = {}
    needs = {}
    for op in graph.ops:
        read = [*graph.operands(op), *(x for x, _ in graph.scalar_sources(op))]
        touched = overwritten.intersection(map(graph.storage, [*read, *op.outputs]))
        needs[op] = {producers[x] for x in read if x in producers} | {last[x] for x in touched if x in last}
        last.update(dict.fromkeys(touched, op))
    return needs


def _not_worth_compiling(partitions: list[Partition], total: int, limits: Limits) -> dict[OpCall, str]:
    runs = sorted((each.ops for each in partitions if each.on_device), key=len)
    if len(runs) > 1 and len(runs[-1]) > limits.single_fusion_ratio_threshold * total:
        why = "another sub-graph is above single_fusion_ratio_threshold"
        return {op: why for run in runs[:-1] for op in run}
    small = (run for run in runs if len(run) < min(limits.minimum_segment_size, total))
    return {op: "its sub-graph is below minimum_segment_size" for run in small for op in run}


FIXED_BATCH = differences.PossibleRefusal(
    "`dynamic_batch_size=True` for a sub-graph whose inputs and outputs differ in dimension 0. The real SDK "
    "may fail to load it. Here a call at the traced size works, and any other fails.",
    "public log",
)
differences.Matched(
    "An embedding of fixed indices, such as positions, runs on the CPU and is an input of its sub-graph. Its "
    "rows do not follow the batch, so dynamic batching fails with `Inconsistent batch sizes`.",
    "public log",
)

# Operators that can give constant indices a row for each sample.
_SIZED_BY_BATCH = frozenset(
    f"aten::{name}"
    for name in "broadcast_to expand expand_as full full_like new_full new_ones new_zeros ones ones_like "
    "repeat tile zeros zeros_like".split()
)


def fixed_embeddings(graph: OperatorGraph, variables: set[Value], on_cpu: Collection[OpCall]) -> set[Value]:
    """Find the constants that come from a CPU embedding, and whose rows do not follow the batch size."""
    examples = (graph.examples[x] for x in graph.inputs)
    batches = {x.shape[0] for x in examples if isinstance(x, Tensor) and x.dim()}
    batched: set[Value] = set()
    fixed: set[Value] = set()
    for op in graph.ops:
        if not variables.isdisjoint(op.outputs):
            continue
        operands = graph.operands(op)
        follows = op.kind in _SIZED_BY_BATCH or not batched.isdisjoint(operands)
        shapes = (graph.examples[x].shape for x in op.outputs if isinstance(graph.examples[x], Tensor))
        if follows and all(shape and shape[0] in batches for shape in shapes):
            batched.update(op.outputs)
        elif (op.kind == "aten::embedding" and op in on_cpu) or not fixed.isdisjoint(operands):
            fixed.update(op.outputs)
    return fixed


def enable_dynamic_batching(traced: nn.Module) -> None:
    """Turn dynamic batching on. As on the device, an unsuitable sub-graph fails only at another size."""
    for binding in bindings_in(traced):
        binding.settings.dynamic_batching = True
        if obstacle := binding.batching.obstacle():
            FIXED_BATCH.warn(
                "With dynamic_batch_size=True, this model takes no other batch size, and may fail to load",
                cause=obstacle.cause,
                fix=obstacle.fix,
            )
