"""Where the inputs of one row of results lie: in one run for a matmul, and one a tap for a convolution."""

import math
from dataclasses import dataclass

from localneuron.graph.types import Shape
from localneuron.host.cpu_kernels.llvm import Value
from localneuron.host.cpu_kernels.views import Axis, offset_along, size_of


@dataclass(frozen=True)
class Strided:
    batch: Axis
    rows: Axis
    runs: Axis = ()  # Through the runs of one row.
    pointers = 1  # In a row's part of the table.

    @property
    def taps(self) -> int:
        return size_of(self.runs)

    def list_runs(self, table: Value, data: Value, batch: Value, row: Value, itemsize: int) -> None:
        table.store(data + (offset_along(self.batch, batch) + offset_along(self.rows, row)) * itemsize)

    def find_runs(self, table: Value, rows: int, tap: Value, itemsize: int) -> list[Value]:
        offset = offset_along(self.runs, tap) * itemsize
        return [(table + row * 8).load("ptr") + offset for row in range(rows)]


@dataclass(frozen=True)
class Windows:
    """Over channels-last images. A row is a position of the result, and a tap in the padding reads zeros."""

    image: Shape
    channels: int
    positions: Shape
    kernel: Shape
    strides: Shape
    dilations: Shape
    padding: Shape  # Before the image.

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    pointers = taps

    def find_runs(self, table: Value, rows: int, tap: Value, itemsize: int) -> list[Value]:
        return [(table + (tap + row * self.taps) * 8).load("ptr") for row in range(rows)]

    def list_runs(self, table: Value, data: Value, batch: Value, row: Value, itemsize: int) -> None:
        """Store a pointer for each tap in `table`."""
        code, run = table.code, self.channels * itemsize
        corner: list[Value] = []
        for count, stride, padding in reversed(
            list(zip(self.positions, self.strides, self.padding, strict=True))
        ):
            corner.insert(0, row % count * stride - padding)
            row //= count

        def visit(d: int, tap: Value, pixel: Value, is_inside: Value) -> None:
            if d == len(corner):
                return (table + tap * 8).store(is_inside.select(data + pixel * run, code.zeros(run)))
            for step in code.range(self.kernel[d]):
                at = corner[d] + step * self.dilations[d]
                inside = is_inside & at.compare("icmp ult", self.image[d])
                visit(d + 1, tap * self.kernel[d] + step, pixel * self.image[d] + at, inside)

        visit(0, code.constant(0), row, code.constant(1, "i1"))
