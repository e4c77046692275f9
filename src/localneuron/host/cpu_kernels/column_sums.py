"""A CPU kernel for sums down columns, as in a batch norm or a bias gradient, and the pass that fuses it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.types import TensorType
from localneuron.host.cpu_kernels.base import CpuKernel, ceil_div
from localneuron.host.cpu_kernels.formula import Formula, VectorWriter
from localneuron.host.cpu_kernels.fusion import Region, is_cheap, is_elementwise, merged, whole_operands
from localneuron.host.cpu_kernels.llvm import Function, Value, Variable
from localneuron.host.cpu_kernels.vectors import WORD, Processor

_TASK_ELEMENTS = 2**14
_PIECE_ROWS = 8  # Summed in a register.
_FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 32, 256  # Of a block. A longer chain of additions would lose digits.


@dataclass(frozen=True)
class ColumnSums(CpuKernel):
    """Sums each result of the formula down its columns, giving partial sums for each block of rows."""

    matrices: int
    rows: int  # Of one matrix.
    formula: Formula

    @property
    def _block(self) -> int:
        return min(max(_TASK_ELEMENTS // self.formula.columns, _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS)

    @property
    def type(self) -> TensorType:
        """The type of the partial sums, whose rows are padded to whole vectors."""
        width = ceil_div(self.formula.columns, self.processor.lanes) * self.processor.lanes
        return TensorType((self.matrices, ceil_div(self.rows, self._block), width), "f32")

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        formula, lanes, floats = self.formula, self.processor.lanes, self.processor.floats
        _, blocks, width = self.type.shape
        summed = [formula.terms[result.term].operands[0] for result in formula.results]
        totals = [result + task * (width * WORD) for result in buffers[len(formula.inputs) :]]
        for column in code.range(width, lanes):
            for total in totals:
                (total + column * WORD).store(code.constant(0, floats))
        first = task % blocks * self._block
        for start in code.range((self.rows - first).at_most(self._block), _PIECE_ROWS):
            top = task // blocks * self.rows + first + start
            for column in code.range(width, lanes):
                count = formula.columns - column if formula.columns % lanes else None
                pieces = [Variable(code.constant(0, floats)) for _ in summed]
                rows = (self.rows - first).at_most(self._block) - start
                for index in code.range(rows.at_most(_PIECE_ROWS)):
                    place = VectorWriter(formula, buffers, self.processor, top + index, column, count)
                    ahead = top + index + _PIECE_ROWS
                    VectorWriter(formula, buffers, self.processor, ahead, column, count).prefetch_inputs()
                    for piece, term in zip(pieces, summed, strict=True):
                        piece.set(piece.get() + place.value(term))
                for total, piece in zip(totals, pieces, strict=True):
                    (address := total + column * WORD).store(address.load(floats) + piece.get())
        return self.matrices * blocks


_FEWEST_ELEMENTS, _FEWEST_ROWS, _FEWEST_COLUMNS = 2**14, 16, 8
_MOST_NODES = 16
_WIDEST_TOTAL = 256


def _sizes(reduction: Node) -> tuple[int, int, int]:
    """Return the number of matrices, and their rows and columns."""
    shape, dims = reduction.operands[0].shape, reduction.attrs["dimensions"]
    if reduction.size == 1:  # The total of a tensor is that of any columns.
        return 1, (size := math.prod(shape)) // (columns := math.gcd(size, _WIDEST_TOTAL)), columns
    first, end = min(dims), max(dims) + 1
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])


def is_column_sum(node: Node) -> bool:
    if node.op != "reduce" or node.attrs.get("combiner") != "add" or node.dtype != "f32":
        return False
    x, start = node.operands
    if x.size < _FEWEST_ELEMENTS or x.size == node.size or ops.splat_value(start) != 0:
        return False
    matrices, rows, columns = _sizes(node)
    return node.size in (1, matrices * columns) and rows >= _FEWEST_ROWS and columns >= _FEWEST_COLUMNS


def _leading_up_to(graph: Graph, sums: list[Node]) -> list[Node]:
    """Find the operators to fuse: those that only the sums use, and those that are cheap to recompute."""
    inside, waiting = set(sums), {x.operands[0] for x in sums}
    while waiting and len(inside) < _MOST_NODES:
        waiting.remove(node := max(waiting, key=lambda x: x.serial))
        can_fuse = is_elementwise(node) and node not in graph.output_set
        if can_fuse and (is_cheap(node) or inside.issuperset(graph.users[node])):
            inside.add(node)
            waiting.update(whole_operands(node))
    return sorted(inside, key=lambda x: x.serial)


def _can_join(graph: Graph, sums: list[Node], later: Node) -> bool:
    """Whether `later` reads the same memory as `sums`, and comes before all of their users."""
    if _sizes(sums[0]) != _sizes(later) or len(sums) == _MOST_NODES // 4:
        return False
    if any(user.serial <= later.serial for x in sums for user in graph.users[x]):
        return False
    reads = [{x for node in _leading_up_to(graph, y) for x in whole_operands(node)} for y in (sums, [later])]
    return not reads[0].isdisjoint(reads[1])


def fuse_column_sums(graph: Graph, processor: Processor) -> Graph:
    groups: list[list[Node]] = []
    for node in filter(is_column_sum, graph.nodes):
        if groups and _can_join(graph, groups[-1], node):
            groups[-1].append(node)
        else:
            groups.append([node])

    def region_of(sums: list[Node]) -> Region:
        matrices, rows, columns = _sizes(sums[0])
        return Region(graph, _leading_up_to(graph, sums), matrices * rows, columns)

    def build(region: Region, new: Mapping[Node, Node]) -> dict[Node, Node]:
        sums = [node for node in region.nodes if node.op == "reduce"]
        formula, inputs, numbers = region.formula(new, None, sums)
        kernel = ColumnSums(processor, *_sizes(sums[0])[:2], formula)
        blocks = kernel.node(inputs, *[kernel.type] * len(sums)).results()
        parts = {x: ops.slice_dim(blocks[numbers[x]], 2, 0, region.columns) for x in sums}
        return {
            x: ops.reshape(ops.reduce("add", parts[x], [1, 2][: 1 + (x.size == 1)]), x.shape) for x in sums
        }

    return merged(graph, {sums[-1]: region_of(sums) for sums in groups}, build) if groups else graph
