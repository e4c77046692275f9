"""Lay a matrix out for a product: strips of one vector's width, each with all its depth in one piece."""

from collections.abc import Sequence
from dataclasses import dataclass

from localneuron.graph.types import TensorType, itemsize
from localneuron.host.cpu_kernels.llvm import Function, Value, vector
from localneuron.host.cpu_kernels.routine import Routine, count_of
from localneuron.host.cpu_kernels.vectors import WORD, as_floats, load_part, rounded_to_bf16, transposed
from localneuron.host.cpu_kernels.views import Axis, offset_along, size_of

_TASK_WORDS = 2**14


@dataclass(frozen=True)
class Pack(Routine):
    """One of the two strides is 1. The last strip is filled with zeros, or repeats the last column."""

    stored_dtype: str  # If it is wider, the elements are rounded.
    dtype: str
    batch: Axis
    columns: int
    column_stride: int
    depth: int
    depth_stride: int

    @property
    def words(self) -> int:
        return self.depth * itemsize(self.dtype) // WORD

    @property
    def type(self) -> TensorType:
        lanes = self.processor.lanes
        return TensorType((size_of(self.batch), count_of(self.columns, lanes), self.words, lanes), "ui32")

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        batches, strips, words, lanes = self.type.shape
        # A task reads along the stored rows, as far as it can.
        is_turned = self.depth_stride == 1
        width = max(1, _TASK_WORDS // (words * lanes)) if is_turned else min(strips, _TASK_WORDS // lanes**2)
        height = words if is_turned else max(lanes, _TASK_WORDS // (width * lanes))
        across, down = count_of(strips, width), count_of(words, height)
        batch, first_strip, first_word = (
            task // (across * down),
            task // down % across * width,
            task % down * height,
        )
        matrix = buffers[0] + offset_along(self.batch, batch) * itemsize(self.stored_dtype)
        for index in code.range((strips - first_strip).at_most(width)):
            strip = first_strip + index
            place = buffers[1] + ((batch * strips + strip) * words + first_word) * (lanes * WORD)
            if is_turned:
                self._turn(matrix, strip * lanes, place)
            else:
                for word in code.range((words - first_word).at_most(height)):
                    (place + word * (lanes * WORD)).store(
                        self._across(matrix, strip * lanes, first_word + word)
                    )
        return batches * across * down

    def _halves(self, address: Value, lanes: int, count: Value | None = None) -> Value:
        """Elements as bf16, in the low halves of words."""
        bits = load_part(address, vector(lanes, f"i{8 * itemsize(self.stored_dtype)}"), count)
        if self.stored_dtype == "bf16":
            return bits.cast("zext", "i32")
        return rounded_to_bf16(as_floats(bits)).cast("bitcast", "i32") >> 16

    def _across(self, matrix: Value, column: Value, word: Value) -> Value:
        """One word of each column of a strip."""
        lanes, size = self.processor.lanes, itemsize(self.stored_dtype)
        count = self.columns - column if self.columns % lanes else None
        start = matrix + (word * (WORD // itemsize(self.dtype) * self.depth_stride) + column) * size
        if self.dtype == "f32":
            return load_part(start, self.processor.words, count)
        return (
            self._halves(start, lanes, count)
            | self._halves(start + self.depth_stride * size, lanes, count) << 16
        )

    def _along(self, line: Value, word: Value, count: int) -> Value:
        """So many words of one column."""
        if self.stored_dtype == self.dtype:
            return (line + word * WORD).load(vector(count, "i32"))
        return (
            self._halves(line + word * (2 * WORD), 2 * count)
            .cast("trunc", "i16")
            .bitcast(vector(count, "i32"))
        )

    def _turn(self, matrix: Value, column: Value, place: Value) -> None:
        """Copy the columns' words in squares, transpose those, and then do what is left a word at a time."""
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
