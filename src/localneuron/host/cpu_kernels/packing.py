"""The CPU kernels that pack a matrix, or a convolution's weights, in the order that `Matmul` reads them.

A packed matrix consists of strips that are one vector wide, each contiguous along the depth.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from localneuron.graph.types import TensorType, itemsize
from localneuron.host.cpu_kernels.base import CpuKernel, ceil_div
from localneuron.host.cpu_kernels.llvm import Function, Index, Value, vector
from localneuron.host.cpu_kernels.vectors import (
    WORD,
    Processor,
    as_floats,
    load_part,
    prefetch,
    rounded_to_bf16,
    transposed,
)
from localneuron.host.cpu_kernels.views import Axis, offset_along, size_of

_TASK_WORDS = 2**14


def _halves(
    processor: Processor, address: Value, stored_dtype: str, lanes: int, count: Index | None = None
) -> Value:
    """Load elements as bf16, each in the low half of a word."""
    bits = load_part(address, vector(lanes, f"i{8 * itemsize(stored_dtype)}"), count)
    if stored_dtype == "bf16":
        return bits.cast("zext", "i32")
    return rounded_to_bf16(as_floats(bits), processor.multiplies_bf16).cast("bitcast", "i32") >> 16


@dataclass(frozen=True)
class Pack(CpuKernel):
    """Packs a matrix, one of whose strides is 1. The last strip is padded with zeros or the last column."""

    stored_dtype: str  # If it is wider, the elements are rounded.
    dtype: str
    batch: Axis
    columns: int
    column_stride: int
    depth: int
    depth_stride: int
    pairs_halves: bool = False  # A word has an element from each half of the depth, and not two neighbours.

    @property
    def words(self) -> int:
        return ceil_div(self.depth * itemsize(self.dtype), WORD)

    @property
    def type(self) -> TensorType:
        lanes = self.processor.lanes
        return TensorType((size_of(self.batch), ceil_div(self.columns, lanes), self.words, lanes), "ui32")

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        batches, strips, words, lanes = self.type.shape
        # A task reads along the stored rows, as far as it can.
        is_transposed = self.depth_stride == 1 and not self.pairs_halves
        width = (
            max(1, _TASK_WORDS // (words * lanes)) if is_transposed else min(strips, _TASK_WORDS // lanes**2)
        )
        height = words if is_transposed else max(lanes, _TASK_WORDS // (width * lanes))
        across, down = ceil_div(strips, width), ceil_div(words, height)
        batch = task // (across * down)
        first_strip = task // down % across * width
        first_word = task % down * height
        matrix = buffers[0] + offset_along(self.batch, batch) * itemsize(self.stored_dtype)
        for index in code.range((strips - first_strip).at_most(width)):
            strip = first_strip + index
            place = buffers[1] + ((batch * strips + strip) * words + first_word) * (lanes * WORD)
            if is_transposed:
                self._transpose_strip(matrix, strip * lanes, place)
            else:
                for word in code.range((words - first_word).at_most(height)):
                    (place + word * (lanes * WORD)).store(
                        self._across(matrix, strip * lanes, first_word + word)
                    )
        return batches * across * down

    def _across(self, matrix: Value, column: Value, word: Value) -> Value:
        """Load one word from each column of a strip."""
        lanes, size = self.processor.lanes, itemsize(self.stored_dtype)
        count = self.columns - column if self.columns % lanes else None
        step, apart = (1, self.words) if self.pairs_halves else (WORD // itemsize(self.dtype), 1)
        start = matrix + (word * (step * self.depth_stride) + column) * size
        if self.dtype == "f32":
            return load_part(start, self.processor.words, count)
        low = _halves(self.processor, start, self.stored_dtype, lanes, count)
        if self.depth % 2:  # The last word's second half is zero.
            count = word.equals(self.words - 1).select(
                word.code.constant(0), lanes if count is None else count
            )
        high = _halves(
            self.processor, start + apart * self.depth_stride * size, self.stored_dtype, lanes, count
        )
        return low | high << 16

    def _along(self, line: Value, word: Value, count: int) -> Value:
        """Load `count` words of one column."""
        if self.stored_dtype == self.dtype:
            return (line + word * WORD).load(vector(count, "i32"))
        return (
            _halves(self.processor, line + word * (2 * WORD), self.stored_dtype, 2 * count)
            .cast("trunc", "i16")
            .bitcast(vector(count, "i32"))
        )

    def _transpose_strip(self, matrix: Value, column: Value, place: Value) -> None:
        """Pack a strip whose depth is contiguous: transpose whole squares, then copy the rest by words."""
        code, lanes = matrix.code, self.processor.lanes
        whole, row_bytes = self.words // lanes * lanes, lanes * WORD

        def line(lane: Value) -> Value:
            return matrix + (column + lane).at_most(self.columns - 1) * (
                self.column_stride * itemsize(self.stored_dtype)
            )

        for word in code.range(whole, lanes) if whole else ():
            for lane in code.range(lanes):
                (place + (word + lane) * row_bytes).store(self._along(line(lane), word, lanes))
            square = [place + (word + lane) * row_bytes for lane in range(lanes)]
            for address, row in zip(
                square, transposed([x.load(self.processor.words) for x in square]), strict=True
            ):
                address.store(row)
        for lane in code.range(lanes) if whole < self.words else ():
            for rest in code.range(self.words - whole):
                (place + (rest + whole) * row_bytes + lane * WORD).store(
                    self._along(line(lane), rest + whole, 1)
                )


@dataclass(frozen=True)
class PackTaps(CpuKernel):
    """Packs each group of a convolution's weights, whose taps are contiguous as in PyTorch.

    The depth runs through the taps, and within each through the input channels.
    """

    stored_dtype: str
    dtype: str
    groups: Axis
    columns: Axis  # Of one group, as are the channels.
    channels: Axis
    taps: int
    is_reversed: bool  # The last tap comes first, as for a transposed convolution.

    @property
    def type(self) -> TensorType:
        lanes, words = self.processor.lanes, self.taps * size_of(self.channels) * itemsize(self.dtype) // WORD
        return TensorType(
            (size_of(self.groups), ceil_div(size_of(self.columns), lanes), words, lanes), "ui32"
        )

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        groups, strips, words, lanes = self.type.shape
        run, row_bytes, size = words // self.taps, lanes * WORD, itemsize(self.stored_dtype)
        blocks, (whole, rest) = ceil_div(run, lanes), divmod(self.taps, lanes)
        group = task // (strips * blocks)
        if self.columns and self.channels and self.columns[-1][1] < self.channels[-1][1]:
            strip, first_word = task % strips, task // strips % blocks * lanes  # Read in the stored order.
        else:
            strip, first_word = task // blocks % strips, task % blocks * lanes
        weights = buffers[0] + offset_along(self.groups, group) * size
        square = code.allocate(f"[{lanes} x {self.processor.words}]")

        def pack(word: Value, first_tap: Value, count: int) -> None:
            for lane in code.range(lanes):
                column = (strip * lanes + lane).at_most(size_of(self.columns) - 1)
                line = weights + (offset_along(self.columns, column) + first_tap) * size
                (square + lane * row_bytes).store(self._words(line, word, count if count < lanes else None))
            lines = [(square + lane * row_bytes).load(self.processor.words) for lane in range(lanes)]
            for number, line in enumerate(transposed(lines)[:count]):
                tap = self.taps - 1 - number - first_tap if self.is_reversed else first_tap + number
                (buffers[1] + ((group * strips + strip) * words + tap * run + word) * row_bytes).store(line)

        for index in code.range((run - first_word).at_most(lanes)):
            for first_tap in code.range(whole * lanes, lanes) if whole else ():
                pack(first_word + index, first_tap, lanes)
            if rest:
                pack(first_word + index, code.constant(whole * lanes), rest)
        return groups * strips * blocks

    def _words(self, line: Value, word: Value, count: int | None) -> Value:
        """Load one word of channels from each of a vector of taps."""
        lanes, size = self.processor.lanes, itemsize(self.stored_dtype)
        count_in_word = WORD // itemsize(self.dtype)
        runs = [
            line + offset_along(self.channels, word * count_in_word + n) * size for n in range(count_in_word)
        ]
        for run in runs:
            prefetch(run + lanes * self.taps * size)
        if self.dtype == "f32":
            return load_part(runs[0], self.processor.words, count)
        low, high = (_halves(self.processor, run, self.stored_dtype, lanes, count) for run in runs)
        return low | high << 16
