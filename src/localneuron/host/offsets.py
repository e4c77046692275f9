"""Let slices that differ only in their offsets share their code, as the steps of an unrolled loop do.

XLA builds a kernel for each constant offset. So the offsets come from a CPU kernel, which it cannot see into.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rebuild
from localneuron.graph.types import TensorType
from localneuron.host.cpu_kernels.base import CpuKernel
from localneuron.host.cpu_kernels.llvm import Function, Value
from localneuron.host.cpu_kernels.vectors import Processor
from localneuron.host.slice_writes import write_starts

_FEWEST_OFFSETS = 8
_MOST_RESULTS = 64  # Of one kernel.
_MOST_ELEMENTS = 2**31 - 1  # In a dimension, since an offset has 32 bits.


@dataclass(frozen=True)
class Numbers(CpuKernel):
    """Gives each of its numbers as a result."""

    numbers: tuple[int, ...]

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        for buffer, number in zip(buffers, self.numbers, strict=True):
            buffer.store(code.constant(number, "i32"))
        return 1


def _starts(node: Node) -> Sequence[int] | None:
    return node.attrs["start_indices"] if node.op == "slice" else write_starts(node)


def _varying(graph: Graph) -> dict[Node, dict[int, int]]:
    """Map each of many like slices to its offsets, in the dimensions in which those differ."""
    alike = defaultdict[Hashable, dict[Node, Sequence[int]]](dict)
    for node in graph.nodes:
        if (starts := _starts(node)) and node.size and max(node.operands[0].shape) <= _MOST_ELEMENTS:
            alike[node.op, node.type, node.attrs.get("strides"), *(x.type for x in node.operands)][node] = (
                starts
            )
    found: dict[Node, dict[int, int]] = {}
    for group in alike.values():
        if len(set(map(tuple, group.values()))) >= _FEWEST_OFFSETS:
            dims = [
                dim for dim, starts in enumerate(zip(*group.values(), strict=True)) if len(set(starts)) > 1
            ]
            found |= {node: {dim: starts[dim] for dim in dims} for node, starts in group.items()}
    return found


def with_shared_slices(graph: Graph, processor: Processor) -> Graph:
    if not (varying := _varying(graph)):
        return graph
    numbers, hidden = sorted({n for offsets in varying.values() for n in offsets.values()}), dict[int, Node]()
    for first in range(0, len(numbers), _MOST_RESULTS):
        some = tuple(numbers[first : first + _MOST_RESULTS])
        call = Numbers(processor, some).node([], *[TensorType((), "i32")] * len(some))
        hidden.update(zip(some, call.results(), strict=True))

    def build(node: Node, operands: list[Node]) -> Node:
        starts = [hidden[n] if dim in varying[node] else n for dim, n in enumerate(_starts(node) or ())]
        if node.op == "slice":
            strides = node.attrs["strides"]
            spans = [(size - 1) * stride + 1 for size, stride in zip(node.shape, strides, strict=True)]
            return ops.slice_(ops.dynamic_slice(operands[0], starts, spans), [0] * node.rank, spans, strides)
        return ops.update_slice(operands[0], operands[1], starts)

    return Graph(graph.inputs, rebuild(graph, graph.inputs, build, only=varying))
