"""Lay a matrix out for a product: strips of one vector's width, each with all its depth in one piece."""

from collections.abc import Sequence
from dataclasses import dataclass

from localneuron.graph.types import TensorType, itemsize
from localneuron.runtime.host.routines.llvm import Function, Value, vector
from localneuron.runtime.host.routines.routine import Routine, count_of
from localneuron.runtime.host.routines.vectors import WORD, load_part
from localneuron.runtime.host.routines.views import Axis, offset_along, size_of

_TASK_WORDS = 2**14


@dataclass(frozen=True)
class Pack(Routine):
    """One of the two strides is 1. The last strip is filled with zeros, or repeats the last column."""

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
        matrix = buffers[0] + offset_along(self.batch, batch) * itemsize(self.dtype)
        for index in code.range((strips - first_strip).at_most(width)):
            strip = first_strip + index
            place = buffers[1] + ((batch * strips + strip) * words + first_word) * (lanes * WORD)
            if is_turned:
                self._turn(matrix, strip * lanes, place)
            else:
                for word in code.range((words - first_word).at_most(height)):
                    (place + word * (lanes * WORD)).store(self._row(matrix, strip * lanes, first_word + word))
        return batches * across * down

    def _row(self, matrix: Value, column: Value, word: Value) -> Value:
        lanes, size = self.processor.lanes, itemsize(self.dtype)
        count = self.columns - column if self.columns % lanes else None
        start = matrix + (word * (WORD // size * self.depth_stride) + column) * size
        first = load_part(start, vector(lanes, f"i{8 * size}"), count)
        if size == WORD:
            return first
        second = load_part(start + self.depth_stride * size, first.type, count)
        return first.cast("zext", "i32") | second.cast("zext", "i32") << 16

    def _turn(self, matrix: Value, column: Value, place: Value) -> None:
        """Transpose squares of words, and then what is left a word at a time."""
        code, lanes = matrix.code, self.processor.lanes
        whole, stride = self.words // lanes * lanes, self.column_stride * itemsize(self.dtype)

        def line(lane: Value | int) -> Value:
            return matrix + (column + lane).at_most(self.columns - 1) * stride

        for word in code.range(whole, lanes) if whole else ():
            square = [(line(lane) + word * WORD).load(self.processor.words) for lane in range(lanes)]
            for number, row in enumerate(_transposed(square)):
                (place + (word + number) * (lanes * WORD)).store(row)
        for lane in code.range(lanes) if whole < self.words else ():
            for rest in code.range(self.words - whole):
                word = rest + whole
                (place + (word * lanes + lane) * WORD).store((line(lane) + word * WORD).load("i32"))


def _transposed(rows: list[Value]) -> list[Value]:
    """Each round swaps the two off-diagonal quarters of every square of twice `half`."""
    lanes = len(rows)
    for half in (2**power for power in range(lanes.bit_length() - 1)):
        upper = [lane + lanes - half if lane & half else lane for lane in range(lanes)]
        lower = [pick + half for pick in upper]
        rows = [
            rows[row - half].shuffle(rows[row], lower)
            if row & half
            else rows[row].shuffle(rows[row + half], upper)
            for row in range(lanes)
        ]
    return rows
