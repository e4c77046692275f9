"""A CPU kernel that transposes in squares of vectors, where XLA would move single elements."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rebuild
from localneuron.graph.types import itemsize
from localneuron.host.cpu_kernels import vectors, views
from localneuron.host.cpu_kernels.base import CpuKernel, ceil_div
from localneuron.host.cpu_kernels.llvm import Function, Value
from localneuron.host.cpu_kernels.vectors import WORD, Processor
from localneuron.host.cpu_kernels.views import Axis, offset_along, size_of

_FEWEST_ELEMENTS, _SHORTEST_SIDE = 2**14, 8
_TASK_SIDE = 128


@dataclass(frozen=True)
class Transpose(CpuKernel):
    """Transposes a stack of matrices whose rows are contiguous before, and whose columns are after."""

    dtype: str
    batch_before: Axis
    batch_after: Axis
    rows_before: Axis
    columns_after: Axis

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        rows, columns = size_of(self.rows_before), size_of(self.columns_after)
        lanes, size, floats = self.processor.lanes, itemsize(self.dtype), self.processor.floats
        down, across = ceil_div(rows, _TASK_SIDE), ceil_div(columns, _TASK_SIDE)
        batch, top, left = task // (down * across), task // across % down, task % across
        source = buffers[0] + offset_along(self.batch_before, batch) * size
        target = buffers[1] + offset_along(self.batch_after, batch) * size
        square = code.allocate(f"[{lanes} x {floats}]")
        lines = [square + lane * lanes * WORD for lane in range(lanes)]
        for across_task in code.range((columns - left * _TASK_SIDE).at_most(_TASK_SIDE), lanes):
            column = left * _TASK_SIDE + across_task
            for down_task in code.range((rows - top * _TASK_SIDE).at_most(_TASK_SIDE), lanes):
                row = top * _TASK_SIDE + down_task
                for lane in code.range((rows - row).at_most(lanes)):
                    address = source + (offset_along(self.rows_before, row + lane) + column) * size
                    count = columns - column if columns % lanes else None
                    (square + lane * (lanes * WORD)).store(vectors.load(address, self.dtype, lanes, count))
                for line, x in zip(lines, vectors.transposed([y.load(floats) for y in lines]), strict=True):
                    line.store(x)
                for lane in code.range((columns - column).at_most(lanes)):
                    address = target + (offset_along(self.columns_after, column + lane) + row) * size
                    x = (square + lane * (lanes * WORD)).load(floats)
                    vectors.store(address, x, self.dtype, rows - row if rows % lanes else None)
        return size_of(self.batch_before) * down * across


def _sides(node: Node) -> tuple[list[int], list[int]]:
    """Return the operand's dimensions that form a matrix's rows, and those that form its columns."""
    shape, order = node.operands[0].shape, node.attrs["permutation"]
    before, after = [d for d, n in enumerate(shape) if n > 1], [d for d in order if shape[d] > 1]
    rows, columns = list[int](), list[int]()
    while True:  # The shorter side takes its next dimension, until neither has a free one.
        sides = [
            (side, dims)
            for side, dims in ((rows, after), (columns, before))
            if dims[-1] not in rows + columns
        ]
        if not sides:
            return rows, columns
        side, dims = min(sides, key=lambda pair: math.prod(shape[d] for d in pair[0]))
        side.insert(0, dims.pop())
        if not dims:
            return rows, columns


def is_slow_transpose(node: Node) -> bool:
    if node.op != "transpose" or node.dtype not in ("f32", "bf16") or node.size < _FEWEST_ELEMENTS:
        return False
    shape = node.operands[0].shape
    return all(math.prod(shape[d] for d in side) >= _SHORTEST_SIDE for side in _sides(node))


def _as_kernel_call(node: Node, processor: Processor) -> Node:
    x, order = node.operands[0], node.attrs["permutation"]
    if x.op == "reverse":  # As of a kernel's taps, which are the outer dimensions afterwards.
        dims = tuple(sorted(order.index(d) for d in x.attrs["dimensions"]))
        return x.clone([_as_kernel_call(node.clone(x.operands), processor)], node.type, dimensions=dims)
    (rows, columns), before = _sides(node), views.plain(x)
    after = views.View(x, [views.plain(node).axes[order.index(d)] for d in range(x.rank)])
    batch = [d for d in range(x.rank) if d not in rows + columns]
    axes = before.along(batch), after.along(batch), before.along(rows), after.along(columns)
    return Transpose(processor, x.dtype, *axes).node([x], node.type)


def select_transposes(graph: Graph, processor: Processor, once: Container[Node]) -> Graph:
    """Replace slow transposes with the kernel, except those in `once`, which run only at load."""
    taken = {node for node in graph.nodes if is_slow_transpose(node) and node not in once}

    def build(node: Node, operands: list[Node]) -> Node:
        return _as_kernel_call(node.clone(operands), processor) if node in taken else node.clone(operands)

    return Graph(graph.inputs, rebuild(graph, graph.inputs, build)) if taken else graph
