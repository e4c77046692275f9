"""A convolution in which each channel has its own kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

from localneuron.graph.types import itemsize
from localneuron.runtime.host.routines import vectors
from localneuron.runtime.host.routines.formula import Summing
from localneuron.runtime.host.routines.llvm import Function, Value, Variable
from localneuron.runtime.host.routines.routine import count_of
from localneuron.runtime.host.routines.rows import Windows

_TASK_PRODUCTS = 2**17
_MOST_UNROLLED_TAPS = 9


@dataclass(frozen=True, kw_only=True)
class Depthwise(Summing):
    """The weights are fp32, with a row of channels for each tap."""

    rows: int
    inputs: Windows
    input_dtype: str

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        taps, lanes, size = self.inputs.taps, self.processor.lanes, itemsize(self.input_dtype)
        columns = self.formula.columns
        block, table = count_of(_TASK_PRODUCTS, taps * columns), code.allocate(f"[{taps} x ptr]")
        unrolled = max(count for count in range(1, _MOST_UNROLLED_TAPS + 1) if taps % count == 0)
        for index in code.range((self.rows - task * block).at_most(block)):
            row = task * block + index
            self.inputs.list_runs(table, buffers[0], code.constant(0), row, size)
            for column in code.range(columns, lanes):
                total, place = (
                    Variable(code.constant(0, self.processor.floats)),
                    self.place(buffers, row, column),
                )
                for first in code.range(taps, unrolled):
                    part = code.constant(0, self.processor.floats)
                    for tap in (first + number for number in range(unrolled)):
                        run, weights = (table + tap * 8).load("ptr"), buffers[1] + tap * (columns * 4)
                        x = vectors.load(run + column * size, self.input_dtype, lanes, place.count)
                        y = vectors.load(weights + column * 4, "f32", lanes, place.count)
                        part = vectors.multiply_add(x, y, part)
                    total.set(total.get() + part)
                place.finish(total.get())
        return count_of(self.rows, block)
