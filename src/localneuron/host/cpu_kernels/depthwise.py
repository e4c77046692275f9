"""CPU kernels for depthwise convolutions and their weight gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

from localneuron.graph.types import TensorType, itemsize
from localneuron.host.cpu_kernels import vectors
from localneuron.host.cpu_kernels.base import CpuKernel, ceil_div
from localneuron.host.cpu_kernels.formula import EpilogueKernel, vectors_of_row
from localneuron.host.cpu_kernels.llvm import Function, Value, Variable
from localneuron.host.cpu_kernels.vectors import WORD
from localneuron.host.cpu_kernels.views import Windows

_TASK_PRODUCTS = 2**17
_MOST_UNROLLED_TAPS = 9
_BLOCK_ROWS, _PIECE_ROWS = 256, 16


def _unrolled(taps: int) -> int:
    return max(count for count in range(1, _MOST_UNROLLED_TAPS + 1) if taps % count == 0)


@dataclass(frozen=True, kw_only=True)
class Depthwise(EpilogueKernel):
    """A depthwise convolution. Its weights are fp32, with a row of channels for each tap."""

    rows: int
    inputs: Windows
    input_dtype: str

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        taps, lanes, size = self.inputs.taps, self.processor.lanes, itemsize(self.input_dtype)
        columns = self.formula.columns
        block, table = ceil_div(_TASK_PRODUCTS, taps * columns), code.allocate(f"[{taps} x ptr]")
        unrolled = _unrolled(taps)
        for index in code.range((self.rows - task * block).at_most(block)):
            row = task * block + index
            self.inputs.list_runs(table, buffers[0], code.constant(0), row, size)
            for column in code.range(columns, lanes):
                total = Variable(code.constant(0, self.processor.floats))
                place = self.place(buffers, row, column, columns - column if columns % lanes else None)
                for first in code.range(taps, unrolled):
                    part = code.constant(0, self.processor.floats)
                    for tap in (first + number for number in range(unrolled)):
                        run, weights = (table + tap * 8).load("ptr"), buffers[1] + tap * (columns * 4)
                        x = vectors.load(run + column * size, self.input_dtype, lanes, place.count)
                        y = vectors.load(weights + column * 4, "f32", lanes, place.count)
                        part = vectors.multiply_add(x, y, part)
                    total.set(total.get() + part)
                place.finish(total.get())
        return ceil_div(self.rows, block)


@dataclass(frozen=True)
class DepthwiseGradient(CpuKernel):
    """The weight gradient of a depthwise convolution, as partial sums for each block of rows."""

    rows: int
    inputs: Windows

    @property
    def type(self) -> TensorType:
        """The type of the partial sums, whose rows are padded to whole vectors."""
        width = ceil_div(self.inputs.channels, self.processor.lanes) * self.processor.lanes
        return TensorType((ceil_div(self.rows, _BLOCK_ROWS), self.inputs.taps, width), "f32")

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        (blocks, taps, width), channels = self.type.shape, self.inputs.channels
        lanes, floats, unrolled = self.processor.lanes, self.processor.floats, _unrolled(taps)
        table = code.allocate(f"[{_PIECE_ROWS * taps} x ptr]")
        sums = buffers[2] + task * (taps * width * WORD)
        for offset in code.range(taps * width, lanes):
            (sums + offset * WORD).store(code.constant(0, floats))
        for start in code.range((self.rows - task * _BLOCK_ROWS).at_most(_BLOCK_ROWS), _PIECE_ROWS):
            first_row = task * _BLOCK_ROWS + start
            rows = (self.rows - first_row).at_most(_PIECE_ROWS)
            for row in code.range(rows):
                self.inputs.list_runs(table + row * (taps * 8), buffers[0], task, first_row + row, WORD)
            for column, count in vectors_of_row(code, channels, lanes):
                for first in code.range(taps, unrolled):
                    places = [sums + ((first + n) * width + column) * WORD for n in range(unrolled)]
                    totals = [Variable(place.load(floats)) for place in places]
                    for row in code.range(rows):
                        address = buffers[1] + ((first_row + row) * channels + column) * WORD
                        y = vectors.load(address, "f32", lanes, count)
                        for n, total in enumerate(totals):
                            run = (table + (row * taps + first + n) * 8).load("ptr")
                            x = vectors.load(run + column * WORD, "f32", lanes, count)
                            total.set(vectors.multiply_add(x, y, total.get()))
                    for place, total in zip(places, totals, strict=True):
                        place.store(total.get())
        return blocks
