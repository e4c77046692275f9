"""Strided addressing, by which a CPU kernel reads a transposed, broadcast or windowed tensor with no copy."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import Shape
from localneuron.host.cpu_kernels.base import ceil_div
from localneuron.host.cpu_kernels.llvm import Function, Index, Value
from localneuron.host.cpu_kernels.vectors import counting, in_each_lane

# A dimension, as the sizes and strides of the stored dimensions that it runs through, outermost first.
Axis = tuple[tuple[int, int], ...]


def joined(axes: Iterable[Axis]) -> Axis:
    """Merge axes into one, with as few parts as possible."""
    parts: list[tuple[int, int]] = []
    for size, stride in (part for axis in axes for part in axis if part[0] > 1):
        if parts and parts[-1][1] == size * stride:
            size *= parts.pop()[0]
        parts.append((size, stride))
    return tuple(parts)


def size_of(axis: Axis) -> int:
    return math.prod(size for size, _ in axis)


def stride_of(axis: Axis) -> int | None:
    """Return the axis's stride, or None if it has more than one."""
    return 1 if not axis else axis[0][1] if len(axis) == 1 else None


def offset_along(axis: Axis, index: Value) -> Value:
    offset = index.code.constant(0)
    for size, stride in reversed(axis[1:]):
        offset, index = offset + index % size * stride, index // size
    return offset + index * axis[0][1] if axis else offset


def split(axis: Axis, shape: Sequence[int]) -> list[Axis] | None:
    """Split an axis into axes of these sizes. Return None if no strides can express that."""
    pending, axes = list(axis), list[Axis]()
    for wanted in shape:
        parts = []
        while wanted > 1:
            size, stride = pending.pop(0)
            if size % wanted and wanted % size:
                return None
            taken = min(size, wanted)
            parts.append((taken, stride * (size // taken)))
            pending[:0] = [(size // taken, stride)] if taken < size else []
            wanted //= taken
        axes.append(tuple(parts))
    return axes


class View(NamedTuple):
    """A tensor, as a strided view of the stored tensor that it comes from."""

    stored: Node
    axes: Sequence[Axis]  # Strides count elements.
    start: int = 0

    def along(self, dims: Iterable[int]) -> Axis:
        return joined(self.axes[d] for d in dims)


def plain(x: Node) -> View:
    return View(x, [joined([((size, math.prod(x.shape[d + 1 :])),)]) for d, size in enumerate(x.shape)])


def view_of(x: Node, sliced: bool = False) -> View:
    """With `sliced`, the view may be a part of the last dimension, and start within the stored tensor."""
    if sliced and x.op == "slice":
        return _sliced(x)
    if x.op not in ("broadcast_in_dim", "convert", "reshape", "transpose"):
        return plain(x)
    stored, axes, start = view_of(x.operands[0], sliced)
    if x.op == "convert":
        return View(ops.convert(stored, x.dtype), axes, start) if stored.size <= x.size else plain(x)
    if x.op == "transpose":
        return View(stored, [axes[d] for d in x.attrs["permutation"]], start)
    if x.op == "reshape":
        parts = split(joined(axes), x.shape)
        return plain(x) if parts is None else View(stored, parts, start)
    return View(stored, _broadcast(axes, x), start)


def _sliced(x: Node) -> View:
    """Slices of other dimensions are copied. Else each step of an unrolled loop would need its own kernel."""
    (whole,) = x.operands
    stored, axes, start = view_of(whole, sliced=True)
    last = max((d for d, size in enumerate(whole.shape) if size > 1), default=0)
    is_run = stride_of(axes[last]) == x.attrs["strides"][last] == 1 and x.shape[last] > 1
    if not is_run or x.shape[:last] != whole.shape[:last] or not x.size:
        return plain(x)
    run = ((x.shape[last], 1),)
    return View(stored, [*axes[:last], run, *axes[last + 1 :]], start + x.attrs["start_indices"][last])


def choices(x: Node) -> list[View]:
    """List the views by which a formula could read `x`, from the one that stores the least."""
    return [view_of(x, sliced=True), view_of(x), *([spread(x)] if x.op == "broadcast_in_dim" else [])]


def spread(broadcast: Node) -> View:
    """Return a broadcast as a view of its own operand."""
    return View(broadcast.operands[0], _broadcast(plain(broadcast.operands[0]).axes, broadcast))


def _broadcast(axes: Sequence[Axis], node: Node) -> list[Axis]:
    given = dict(zip(node.attrs["broadcast_dimensions"], axes, strict=True))
    return [given.get(d) or joined([((size, 0),)]) for d, size in enumerate(node.shape)]


_ROWS_AT_ONCE = 8


class Table:
    """Pointers to the inputs of a block of rows, on the stack. Any rows after the last one repeat it."""

    def __init__(self, code: Function, rows: int, pointers: int, itemsize: int) -> None:
        self.rows, self.itemsize = ceil_div(rows, _ROWS_AT_ONCE) * _ROWS_AT_ONCE, itemsize
        self._memory = code.allocate(f"[{self.rows * pointers} x ptr]")

    def entry(self, row: Index, pointer: Index) -> Value:
        return self._memory + pointer * (self.rows * 8) + row * 8


@dataclass(frozen=True)
class Strided:
    """Locates a matmul's inputs: a row is one run of elements, or several at a fixed stride."""

    batch: Axis
    rows: Axis
    runs: Axis = ()  # Through the runs of one row.
    pointers = 1  # In a row's part of the table.

    @property
    def taps(self) -> int:
        return size_of(self.runs)

    def meets(self, batch: Value, tap: Value) -> Value | None:
        return None

    def list_runs(self, table: Table, data: Value, batch: Value, first: Value, count: Value) -> None:
        for index in data.code.range(table.rows):
            row = first + index.at_most(count - 1)
            offset = offset_along(self.batch, batch) + offset_along(self.rows, row)
            table.entry(index, 0).store(data + offset * table.itemsize)

    def find_run(self, table: Table, row: Index, tap: Value) -> Value:
        return table.entry(row, 0).load("ptr") + offset_along(self.runs, tap) * table.itemsize


@dataclass(frozen=True)
class Windows:
    """Locates a convolution's inputs in channels-last images: a row is an output position.

    It has one run of channels for each tap. A tap in the padding, or between spread pixels, reads zeros.
    """

    image: Shape
    channels: int
    positions: Shape
    kernel: Shape
    strides: Shape
    dilations: Shape
    padding: Shape  # Before the image.
    spreads: Shape  # From one pixel to the next, in a transposed convolution.
    border: int = 0  # The bits of each word in the padding.

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    pointers = taps

    def meets(self, batch: Value, tap: Value) -> Value | None:
        """Whether any row of this batch needs the tap, or None if every batch needs all."""
        return None

    def _meets_along(self, batch: Value, d: int, step: Value) -> Value | None:
        return None

    def _position(self, batch: Value, row: Value) -> list[Value]:
        """Return the number of a row's image, and then its position in the result."""
        return _digits(row, self.positions)

    def find_run(self, table: Table, row: Index, tap: Index) -> Value:
        return table.entry(row, tap).load("ptr")

    def list_runs(self, table: Table, data: Value, batch: Value, first: Value, count: Value) -> None:
        """Fill the table for `count` rows, a vector of them at a time."""
        code, run = data.code, self.channels * table.itemsize
        start, outside = (
            x.cast("ptrtoint", "i64").spread(_ROWS_AT_ONCE) for x in (data, code.repeated(self.border, run))
        )

        def visit(index: Value, position: list[Value], tap: Value, pixel: Value, is_inside: Value) -> None:
            if not position:
                pointers = is_inside.select(start + pixel.cast("zext", "i64") * run, outside)
                return table.entry(index, tap).store(pointers)
            d = len(self.kernel) - len(position)
            corner = position[0] * self.strides[d] - self.padding[d]
            for step in code.range(self.kernel[d]):
                meets = self._meets_along(batch, d, step)
                with nullcontext() if meets is None else code.when(meets):
                    shift = in_each_lane(step * self.dilations[d], _ROWS_AT_ONCE)
                    at, between = divmod(corner + shift, self.spreads[d])
                    inside = is_inside & at.compare("icmp ult", self.image[d]) & between.equals(0)
                    visit(
                        index, position[1:], tap * self.kernel[d] + step, pixel * self.image[d] + at, inside
                    )

        for index in code.range(table.rows, _ROWS_AT_ONCE):
            rows = counting(code, _ROWS_AT_ONCE) + in_each_lane(first + index, _ROWS_AT_ONCE)
            image, *position = self._position(
                batch, rows.at_most(in_each_lane(first + count - 1, _ROWS_AT_ONCE))
            )
            visit(index, position, code.constant(0), image, image.equals(image))


def _digits(number: Value, bases: Shape) -> list[Value]:
    """Split a row-major index. The first digit is what is left over."""
    digits: list[Value] = []
    for base in reversed(bases):
        number, digit = divmod(number, base)
        digits.insert(0, digit)
    return [number, *digits]


@dataclass(frozen=True)
class PhasedWindows(Windows):
    """The windows of a transposed convolution, with a batch of rows for each phase.

    A phase is the positions that leave one remainder when divided by the spreads. They all meet pixels with
    the same few taps, so the other taps are skipped.
    """

    @property
    def positions_in_phase(self) -> Shape:
        return tuple(map(ceil_div, self.positions, self.spreads))

    def meets(self, batch: Value, tap: Value) -> Value:
        steps = _digits(tap, self.kernel)[1:]
        return functools.reduce(operator.and_, (self._meets_along(batch, *pair) for pair in enumerate(steps)))

    def _meets_along(self, batch: Value, d: int, step: Value) -> Value:
        phase, spread = _digits(batch, self.spreads)[d + 1], self.spreads[d]
        at = phase * self.strides[d] + step * self.dilations[d]
        return (at % spread).equals(self.padding[d] % spread)

    def _position(self, batch: Value, row: Value) -> list[Value]:
        batch = in_each_lane(batch, row.lanes) if row.lanes else batch
        (image, *within), (_, *phase) = _digits(row, self.positions_in_phase), _digits(batch, self.spreads)
        return [
            image,
            *(at * spread + rest for at, spread, rest in zip(within, self.spreads, phase, strict=True)),
        ]

    def result_row(self, batch: Value, row: Value) -> tuple[Value, Value]:
        """Return the result's row, and whether it exists: a later phase may have fewer positions."""
        (row, *position), exists = self._position(batch, row), row.code.constant(1, "i1")
        for at, count in zip(position, self.positions, strict=True):
            row, exists = row * count + at, exists & (at < count)
        return row, exists
