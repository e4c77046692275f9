"""CPU kernels in which each lane is a channel: poolings, and convolutions with narrow groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from localneuron.graph import ops
from localneuron.graph.types import TensorType, itemsize
from localneuron.host.cpu_kernels import vectors
from localneuron.host.cpu_kernels.base import CpuKernel, ceil_div
from localneuron.host.cpu_kernels.formula import EpilogueKernel, vectors_of_row
from localneuron.host.cpu_kernels.llvm import Function, Value, Variable, vector
from localneuron.host.cpu_kernels.vectors import FUNCTIONS, WORD
from localneuron.host.cpu_kernels.views import Table, Windows

_TASK_PRODUCTS = 2**17
_MOST_POINTERS = 4096  # In a task's table, which is on the stack.
_MOST_UNROLLED_TAPS = 9
_MOST_SPAN, _MOST_LINE_PRODUCTS = 40, 160  # The pixels and the products of one line of a tile.
_BLOCK_ROWS, _PIECE_ROWS = 256, 16


def _unrolled(taps: int) -> int:
    return max(count for count in range(1, _MOST_UNROLLED_TAPS + 1) if taps % count == 0)


@dataclass(frozen=True, kw_only=True)
class _Sliding(EpilogueKernel):
    """Computes a tile of neighbouring results at a time, which share the pixels of each line of taps."""

    rows: int
    inputs: Windows
    input_dtype: str

    @property
    def _steps(self) -> int:
        """The instructions for each tap of one vector."""
        return 1

    def _span(self, width: int) -> int:
        windows = self.inputs
        return (width - 1) * windows.strides[-1] + (windows.kernel[-1] - 1) * windows.dilations[-1] + 1

    @cached_property
    def _width(self) -> int:
        """The results in a tile: as many as waste the least on the end of a line and on loads."""
        taps, positions = self.inputs.kernel[-1], self.inputs.positions[-1]
        lines = self.inputs.taps // taps
        widths = [
            width
            for width in range(2, self.processor.registers // 4 + 1)
            if self._span(width) <= min(_MOST_SPAN, _MOST_POINTERS // (8 * lines))
            and width * taps * self._steps <= _MOST_LINE_PRODUCTS
        ]
        return min(
            [1, *widths],
            key=lambda width: (
                ceil_div(positions, width)
                * ((width + 1) * taps * self._steps + 2 * min(self._span(width), width * taps))
            ),
        )

    def _add_line(
        self,
        totals: Sequence[Variable],
        pixels: Sequence[Sequence[Value]],
        weights: Value,
        count: Value | None,
    ) -> None:
        """Add a line of taps. `pixels` has the address of each tap of each result, which they share."""
        raise NotImplementedError

    def _start(self, code: Function) -> Value:
        return code.constant(0, self.processor.floats)

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        windows, width, columns, lanes = self.inputs, self._width, self.formula.columns, self.processor.lanes
        positions, stride, dilation = windows.positions[-1], windows.strides[-1], windows.dilations[-1]
        across = ceil_div(positions, width)
        if width == 1:
            taps = span = _unrolled(windows.taps) if self._steps == 1 else 1
            dilation = 1
        else:  # The table is that of one wide window for each tile.
            taps, span = windows.kernel[-1], self._span(width)
            windows = replace(
                windows,
                positions=(*windows.positions[:-1], across),
                kernel=(*windows.kernel[:-1], span),
                strides=(*windows.strides[:-1], stride * width),
                dilations=(*windows.dilations[:-1], 1),
            )
        tiles, products = self.rows // positions * across, self.inputs.taps * self._steps * columns * width
        block = min(ceil_div(_TASK_PRODUCTS, products), _MOST_POINTERS // windows.taps)
        table = Table(code, block, windows.taps, itemsize(self.input_dtype))
        in_block = (tiles - task * block).at_most(block)
        windows.list_runs(table, buffers[0], code.constant(0), task * block, in_block)
        offsets = [[result * stride + tap * dilation for tap in range(taps)] for result in range(width)]
        sums = code.allocate(f"[{width} x {self.processor.floats}]")
        for index in code.range(in_block):
            line, tile = divmod(task * block + index, across)
            for column in code.range(columns, lanes):
                count = columns - column if columns % lanes else None
                totals = [Variable(self._start(code)) for _ in range(width)]
                for step in code.range(windows.taps // span):
                    runs = {
                        offset: windows.find_run(table, index, step * span + offset) + column * table.itemsize
                        for offset in sorted(set().union(*offsets))
                    }
                    weights = buffers[1] + (step * (taps * self._steps * columns) + column) * WORD
                    self._add_line(totals, [[runs[n] for n in each] for each in offsets], weights, count)
                for slot, total in enumerate(totals):
                    (sums + slot * lanes * WORD).store(total.get())
                for number in code.range((positions - tile * width).at_most(width)):
                    place = self.place(buffers, line * positions + tile * width + number, column, count)
                    place.finish((sums + number * (lanes * WORD)).load(self.processor.floats))
        return ceil_div(tiles, block)


@dataclass(frozen=True, kw_only=True)
class Depthwise(_Sliding):
    """A convolution whose groups lie side by side in a vector, each with as many outputs as inputs.

    Its weights have a row of words for each tap, and within that for each input of a group.
    """

    group: int = 1
    is_paired: bool = False  # A word of the weights is two bf16 inputs, and not one fp32.

    @property
    def _steps(self) -> int:
        return self.group // (1 + self.is_paired)

    def _add_line(
        self,
        totals: Sequence[Variable],
        pixels: Sequence[Sequence[Value]],
        weights: Value,
        count: Value | None,
    ) -> None:
        lanes, steps, row_bytes = self.processor.lanes, self._steps, self.formula.columns * WORD
        add = vectors.multiply_add_pairs if self.is_paired else vectors.multiply_add
        loaded = {pixel: self._load(pixel, count) for each in pixels for pixel in each}
        for step in range(steps):
            picks = [lane // self.group * steps + step for lane in range(lanes)]
            inputs = {pixel: x.shuffle(x, picks) if self.group > 1 else x for pixel, x in loaded.items()}
            for tap in range(len(pixels[0])):
                y = vectors.load(weights + (tap * steps + step) * row_bytes, "f32", lanes, count)
                for total, each in zip(totals, pixels, strict=True):
                    total.set(add(inputs[each[tap]], y, total.get()))

    def _load(self, pixel: Value, count: Value | None) -> Value:
        lanes = self.processor.lanes
        if self.is_paired:
            return vectors.load_part(pixel, vector(lanes, "i16"), count).bitcast(vector(lanes // 2, "float"))
        return vectors.load(pixel, self.input_dtype, lanes, count)


@dataclass(frozen=True, kw_only=True)
class Pooling(_Sliding):
    """The sum or the maximum of each window. It has no weights, so its second operand is its first."""

    combiner: str

    def _start(self, code: Function) -> Value:
        return vectors.same(super()._start(code), ops.identity_of(self.combiner, "f32"))

    def _add_line(
        self,
        totals: Sequence[Variable],
        pixels: Sequence[Sequence[Value]],
        weights: Value,
        count: Value | None,
    ) -> None:
        lanes = self.processor.lanes
        loaded = {x: vectors.load(x, self.input_dtype, lanes, count) for each in pixels for x in each}
        for total, each in zip(totals, pixels, strict=True):
            for pixel in each:
                total.set(FUNCTIONS[self.combiner](total.get(), loaded[pixel]))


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
        table = Table(code, _PIECE_ROWS, taps, WORD)
        sums = buffers[2] + task * (taps * width * WORD)
        for offset in code.range(taps * width, lanes):
            (sums + offset * WORD).store(code.constant(0, floats))
        for start in code.range((self.rows - task * _BLOCK_ROWS).at_most(_BLOCK_ROWS), _PIECE_ROWS):
            first_row = task * _BLOCK_ROWS + start
            rows = (self.rows - first_row).at_most(_PIECE_ROWS)
            self.inputs.list_runs(table, buffers[0], task, first_row, rows)
            for column, count in vectors_of_row(code, channels, lanes):
                for first in code.range(taps, unrolled):
                    places = [sums + ((first + n) * width + column) * WORD for n in range(unrolled)]
                    totals = [Variable(place.load(floats)) for place in places]
                    for row in code.range(rows):
                        address = buffers[1] + ((first_row + row) * channels + column) * WORD
                        y = vectors.load(address, "f32", lanes, count)
                        for n, total in enumerate(totals):
                            run = self.inputs.find_run(table, row, first + n)
                            x = vectors.load(run + column * WORD, "f32", lanes, count)
                            total.set(vectors.multiply_add(x, y, total.get()))
                    for place, total in zip(places, totals, strict=True):
                        place.store(total.get())
        return blocks
