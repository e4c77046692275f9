"""Split a graph's operators into partitions that alternate between the device and the CPU."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from localneuron.frontends.torch.inference.operator_graph import OpCall, OperatorGraph, Value
from localneuron.frontends.torch.inference.support import LOWERING, Support


@dataclass(eq=False)
class Partition:
    on_device: bool
    ops: list[OpCall]
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


def split_graph(
    graph: OperatorGraph, support: Support, chosen: Collection[str]
) -> tuple[list[Partition], dict[OpCall, str]]:
    """Return the partitions in program order, and the reason why each CPU operator is on the CPU."""
    reasons = {
        **data_dependent_ops(graph, support),
        **{op: "it is in ops_to_partition" for op in graph.ops if op.kind in chosen},
        **dict.fromkeys(support.refused, "the device does not support it"),
    }
    while True:
        runs = itertools.groupby(graph.ops, lambda op: op not in reasons)
        partitions = [Partition(on_device, list(ops)) for on_device, ops in runs]
        if not (moved := [op for op in aliasing_ops(graph, partitions) if op not in reasons]):
            return connect(graph, partitions), reasons
        reasons.update(dict.fromkeys(moved, "it shares memory that another partition writes or reads"))


def data_dependent_ops(graph: OperatorGraph, support: Support) -> dict[OpCall, str]:
    """Find the operators whose input shapes can change between calls, which cannot be compiled."""
    dynamic: set[Value] = set()
    found = {}
    for op in graph.ops:
        is_dynamic = not dynamic.isdisjoint(graph.operands(op)) or any(
            x in dynamic or (x in support.variables and not only_size)
            for x, only_size in graph.scalar_sources(op)
        )
        if is_dynamic:
            found[op] = "its sizes depend on data"
            support.variables.update(op.outputs)
        if written := graph.written[op]:
            dynamic.update(op.outputs if not dynamic.isdisjoint(written) else ())
        elif is_dynamic or support.refused.get(op) == LOWERING:
            dynamic.update(x for x in op.outputs if not _is_scalar(graph.examples[x]))
    return found


def _is_scalar(example: Any) -> bool:
    return isinstance(example, Tensor) and not example.dim()


def aliasing_ops(graph: OperatorGraph, partitions: list[Partition]) -> list[OpCall]:
    """Find the views and writes whose effect would be lost, because the device gets contiguous copies."""
    partition_of = {op: partition for partition in partitions for op in partition.ops}
    producers = {graph.storage(x): op for op in reversed(graph.ops) for x in op.outputs}
    outside = {graph.storage(x) for op in graph.ops for x in graph.operands(op) if not _is_computed(x)}
    sharers: dict[Any, list[OpCall]] = {}
    for op in graph.ops:
        for storage in {graph.storage(x) for x in graph.operands(op)} & set(map(graph.storage, op.outputs)):
            sharers.setdefault(storage, []).append(op)
    moved = []
    for storage, ops in sharers.items():
        writes = [op for op in ops if graph.written[op]]
        # Where there is no view, each later reader takes the result of the write before it.
        spread = len(writes) < len(ops) and len({partition_of[op] for op in (producers[storage], *ops)}) > 1
        if writes and (spread or storage in outside):
            moved += ops
        elif len(partitions) > 1 and any(op.kind == "aten::as_strided" for op in ops):
            moved += ops  # Its strides are those of the CPU's memory, and may reach beyond its operand.
    return moved


def _is_computed(value: Value) -> bool:
    return value.node().kind() not in ("prim::Param", "prim::Constant")


def connect(graph: OperatorGraph, partitions: list[Partition]) -> list[Partition]:
    """Fill in each partition's inputs and outputs, and drop device partitions whose results are unused."""
    needed = set(graph.returned_values())
    for partition in reversed(partitions):
        own = {x: None for op in partition.ops for x in op.outputs}
        taken = [x for op in partition.ops for x in graph.operands(op)]
        if not partition.on_device:  # The device's sizes are fixed, and the CPU measures its own.
            taken += [x for op in partition.ops for x, _ in graph.scalar_sources(op)]
        partition.inputs = [x for x in dict.fromkeys(taken) if x not in own]
        partition.outputs = [x for x in own if x in needed]
        needed.update(partition.inputs)
    return [partition for partition in partitions if partition.outputs or not partition.on_device]
