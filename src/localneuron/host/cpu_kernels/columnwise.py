"""Sums down the columns of a formula, as in a batch norm or the gradient of a bias."""

from collections.abc import Sequence
from dataclasses import dataclass

from localneuron.graph.types import TensorType
from localneuron.host.cpu_kernels.formula import Formula, Place, vectors_of_row
from localneuron.host.cpu_kernels.llvm import Function, Value
from localneuron.host.cpu_kernels.routine import Routine, count_of
from localneuron.host.cpu_kernels.vectors import WORD

_TASK_ELEMENTS = 2**14
_FEWEST_ROWS, _MOST_ROWS = 32, 256  # Of a block. A longer chain of additions would lose digits.


@dataclass(frozen=True)
class Columnwise(Routine):
    """Each result of the formula is a `reduce`, and gets a row of sums for each block of rows."""

    matrices: int
    rows: int  # Of one matrix.
    formula: Formula

    @property
    def _block(self) -> int:
        return min(max(_TASK_ELEMENTS // self.formula.columns, _FEWEST_ROWS), _MOST_ROWS)

    @property
    def type(self) -> TensorType:
        """Its rows are whole vectors."""
        width = count_of(self.formula.columns, self.processor.lanes) * self.processor.lanes
        return TensorType((self.matrices, count_of(self.rows, self._block), width), "f32")

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        formula, lanes, floats = self.formula, self.processor.lanes, self.processor.floats
        _, blocks, width = self.type.shape
        summed = [formula.terms[result.term].operands[0] for result in formula.results]
        totals = [result + task * (width * WORD) for result in buffers[len(formula.inputs) :]]
        for column in code.range(width, lanes):
            for total in totals:
                (total + column * WORD).store(code.constant(0, floats))
        first = task % blocks * self._block
        for index in code.range((self.rows - first).at_most(self._block)):
            row = task // blocks * self.rows + first + index
            for column, count in vectors_of_row(code, formula.columns, lanes):
                place = Place(formula, buffers, lanes, row, column, count)
                for total, term in zip(totals, summed, strict=True):
                    (address := total + column * WORD).store(address.load(floats) + place.value(term))
        return self.matrices * blocks
