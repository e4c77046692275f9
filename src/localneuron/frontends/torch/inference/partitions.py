"""Cut a graph's operators into runs that alternate between the device and the CPU."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from localneuron.frontends.torch.inference.operator_graph import OperatorGraph, Step, Value
from localneuron.frontends.torch.inference.support import LOWERING, Support


@dataclass(eq=False)
class Partition:
    on_device: bool
    steps: list[Step]
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


def cut(
    graph: OperatorGraph, support: Support, chosen: Collection[str]
) -> tuple[list[Partition], dict[Step, str]]:
    """The partitions in the program's order, and the reason for each operator that is left to the CPU."""
    reasons = {
        **shaped_by_data(graph, support),
        **{step: "it is in ops_to_partition" for step in graph.steps if step.kind in chosen},
        **dict.fromkeys(support.refused, "the device does not support it"),
    }
    while True:
        runs = itertools.groupby(graph.steps, lambda step: step not in reasons)
        partitions = [Partition(on_device, list(steps)) for on_device, steps in runs]
        if not (moved := [step for step in sharing_memory(graph, partitions) if step not in reasons]):
            return connected(graph, partitions), reasons
        reasons.update(dict.fromkeys(moved, "it shares memory that another partition writes or reads"))


def shaped_by_data(graph: OperatorGraph, support: Support) -> dict[Step, str]:
    """The operators whose operands can change size from call to call. No compiled graph can take those."""
    unsized: set[Value] = set()
    found = {}
    for step in graph.steps:
        follows_data = not unsized.isdisjoint(graph.operands(step)) or any(
            x in unsized or (x in support.variables and not only_size)
            for x, only_size in graph.consulted(step)
        )
        if follows_data:
            found[step] = "its sizes depend on data"
            support.variables.update(step.outputs)
        if written := graph.written[step]:
            unsized.update(step.outputs if not unsized.isdisjoint(written) else ())
        elif follows_data or support.refused.get(step) == LOWERING:
            unsized.update(x for x in step.outputs if not _is_scalar(graph.examples[x]))
    return found


def _is_scalar(example: Any) -> bool:
    return isinstance(example, Tensor) and not example.dim()


def sharing_memory(graph: OperatorGraph, partitions: list[Partition]) -> list[Step]:
    """The views and writes whose effect would be lost, because the device works on row-major copies."""
    home = {step: partition for partition in partitions for step in partition.steps}
    made = {graph.storage(x): step for step in reversed(graph.steps) for x in step.outputs}
    outside = {graph.storage(x) for step in graph.steps for x in graph.operands(step) if not _is_computed(x)}
    sharers: dict[Any, list[Step]] = {}
    for step in graph.steps:
        for storage in {graph.storage(x) for x in graph.operands(step)} & set(
            map(graph.storage, step.outputs)
        ):
            sharers.setdefault(storage, []).append(step)
    moved = []
    for storage, steps in sharers.items():
        writes = [step for step in steps if graph.written[step]]
        # Where there is no view, each later reader takes the result of the write before it.
        spread = len(writes) < len(steps) and len({home[step] for step in (made[storage], *steps)}) > 1
        if writes and (spread or storage in outside):
            moved += steps
        elif len(partitions) > 1 and any(step.kind == "aten::as_strided" for step in steps):
            moved += steps  # Its strides are those of the CPU's memory, and may reach beyond its operand.
    return moved


def _is_computed(value: Value) -> bool:
    return value.node().kind() not in ("prim::Param", "prim::Constant")


def connected(graph: OperatorGraph, partitions: list[Partition]) -> list[Partition]:
    """Fill in what passes between the partitions."""
    needed = set(graph.outputs) | {x for node in graph.glue_behind(graph.outputs) for x in node.inputs()}
    for partition in reversed(partitions):
        own = {x: None for step in partition.steps for x in step.outputs}
        taken = [x for step in partition.steps for x in graph.operands(step)]
        if not partition.on_device:  # The device's sizes are fixed, and the CPU measures its own.
            taken += [x for step in partition.steps for x, _ in graph.consulted(step)]
        partition.inputs = [x for x in dict.fromkeys(taken) if x not in own]
        partition.outputs = [x for x in own if x in needed]
        needed.update(partition.inputs)
    return [partition for partition in partitions if partition.outputs or not partition.on_device]
