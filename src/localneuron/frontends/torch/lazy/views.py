"""Read and write strided views as reshapes, slices, transposes and broadcasts.

A view is PyTorch's sizes, strides and offset into a row-major value. Only a view that these operators cannot
express, such as an overlapping one, becomes a gather.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from localneuron import differences
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import Shape


class View(NamedTuple):
    sizes: Shape
    strides: Shape
    offset: int

    @property
    def is_dense(self) -> bool:
        """Whether the view is contiguous."""
        return _is_dense(self.sizes, self.strides)

    @property
    def is_expanded(self) -> bool:
        return any(size > 1 and not stride for size, stride in zip(self.sizes, self.strides, strict=True))

    @property
    def may_overlap(self) -> bool:
        """Whether two of its elements may be one element of the value."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.sizes, strict=True)):
            if size > 1 and stride <= reach:
                return True
            reach += (size - 1) * stride
        return False

    def covers(self, total: int) -> bool:
        return math.prod(self.sizes) == total and self.is_dense


@lru_cache(maxsize=4096)
def _is_dense(sizes: Shape, strides: Shape) -> bool:
    pairs = zip(sizes, strides, _row_major(sizes), strict=True)
    return 0 in sizes or all(size == 1 or stride == unit for size, stride, unit in pairs)


@lru_cache(maxsize=4096)
def row_major(sizes: Shape, offset: int = 0) -> View:
    return View(sizes, tuple(_row_major(sizes)), offset)


@lru_cache(maxsize=4096)
def compose(outer: View, inner: View) -> View | None:
    """Merge two views into one, if possible. `inner` sees `outer`'s elements in row-major order."""
    runs = _merged([(size, stride) for size, stride in zip(*outer[:2], strict=True) if size > 1]) or [(1, 1)]
    units = _row_major(tuple(count for count, _ in runs))
    reached = [inner.offset // unit % count for unit, (count, _) in zip(units, runs, strict=True)]
    offset = outer.offset + sum(start * stride for start, (_, stride) in zip(reached, runs, strict=True))
    strides = []
    for size, stride in zip(inner.sizes, inner.strides, strict=True):
        if size <= 1 or not stride:
            strides.append(0)
            continue
        dim = next(d for d, unit in enumerate(units) if unit <= stride)
        step, misaligned = divmod(stride, units[dim])
        reached[dim] += (size - 1) * step
        if misaligned or reached[dim] >= runs[dim][0]:
            return None
        strides.append(runs[dim][1] * step)
    return View(inner.sizes, tuple(strides), offset)


differences.Matched(
    "An in-place operator on an expanded tensor, which PyTorch refuses, changes that tensor alone.",
    "real library",
)
_FILL_OF_EXPANDED = differences.DeviceFault(
    "Filling an expanded tensor does not reach the tensor that was expanded. Here it does, as in PyTorch.",
    "real library",
    fix="Fill the tensor before it is expanded.",
)


def reaches_base_of_expanded(value: Node) -> bool:
    """Whether writing `value` to an expanded tensor changes its base. Only a fill can, and is reported."""
    made = value.regions[0].outputs[0] if value.op == "call" else value
    is_fill = ops.splat_value(made) is not None or (
        made.op == "broadcast_in_dim" and not made.operands[0].rank
    )
    if is_fill:
        text = "On the device, filling an expanded tensor leaves the original as it was"
        _FILL_OF_EXPANDED.report(text, cause="torch-xla makes a copy in `expand`, and not a view")
    return is_fill


class _Window(NamedTuple):
    """A strided slice of the value, once that has been reshaped."""

    shape: Shape
    starts: Shape
    steps: Shape
    counts: Shape

    @property
    def limits(self) -> list[int]:
        return [start + (n - 1) * step + 1 for start, step, n in zip(*self[1:], strict=True)]


def _row_major(shape: Shape) -> list[int]:
    return [math.prod(shape[d + 1 :]) for d in range(len(shape))]


def _fit(shape: Shape, runs: Sequence[tuple[int, int]], offset: int) -> _Window | None:
    """Express the runs, each a (count, stride), as a slice in which each has its own dimension of `shape`."""
    units = _row_major(shape)
    starts = [offset // unit % size for unit, size in zip(units, shape, strict=True)]
    steps, counts, free = [1] * len(shape), [1] * len(shape), 0
    for count, stride in runs:
        for dim in range(free, len(shape)):
            step, misaligned = divmod(stride, units[dim])
            if not misaligned and starts[dim] + (count - 1) * step < shape[dim]:
                steps[dim], counts[dim], free = step, count, dim + 1
                break
        else:
            return None
    return _Window(shape, tuple(starts), tuple(steps), tuple(counts))


def _merged(runs: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for count, stride in runs:
        if merged and merged[-1][1] == count * stride:
            count *= merged.pop()[0]
        merged.append((count, stride))
    return merged


def _factored(total: int, runs: Sequence[tuple[int, int]]) -> Shape:
    """Return the finest shape of `total` elements with a dimension at each stride that can have one."""
    shape, outer = [], total
    for _, stride in runs:
        unit = math.gcd(outer, stride)
        shape.append(outer // unit)
        outer = unit
    return (*shape, outer)


@lru_cache(maxsize=4096)
def _plan(shape: Shape, view: View) -> tuple[list[int], _Window | None]:
    """Return the dimensions that advance through memory, slowest first, and the slice that they cover."""
    moving = [d for d, size in enumerate(view.sizes) if size > 1 and view.strides[d]]
    moving.sort(key=lambda d: -view.strides[d])
    runs = [(view.sizes[d], view.strides[d]) for d in moving]
    merged, total = _merged(runs), math.prod(shape)
    attempts = (shape, runs), (_factored(total, merged), merged), (_factored(total, runs), runs)
    return moving, next(filter(None, (_fit(*attempt, view.offset) for attempt in attempts)), None)


def _positions(sizes: Sequence[int], strides: Sequence[int], offset: int) -> Node:
    positions = ops.full(sizes, offset, "i32")
    for dim, stride in enumerate(strides):
        positions = positions + ops.iota(sizes, dim) * stride
    return positions


def read(base: Node, view: View) -> Node:
    if view.covers(base.size):
        return ops.reshape(base, view.sizes)
    if 0 in view.sizes:
        return ops.full(view.sizes, 0, base.dtype)
    moving, window = _plan(base.shape, view)
    sizes = [view.sizes[d] for d in moving]
    if window is None:
        positions = _positions(sizes, [view.strides[d] for d in moving], view.offset)
        elements = ops.take(ops.reshape(base, (-1,)), 0, positions)
    else:
        elements = ops.slice_(ops.reshape(base, window.shape), window.starts, window.limits, window.steps)
    ordered = ops.transpose(ops.reshape(elements, sizes), [moving.index(d) for d in sorted(moving)])
    return ops.broadcast_in_dim(ordered, view.sizes, sorted(moving))


def write(base: Node, view: View, value: Node) -> Node:
    """Return `base` with the view's elements replaced by `value`."""
    if view.covers(base.size):
        return value
    if 0 in view.sizes:
        return base
    moving, window = _plan(base.shape, view)
    limits = [size if d in moving else 1 for d, size in enumerate(view.sizes)]
    distinct = ops.reshape(
        ops.slice_(value, [0] * value.rank, limits), [view.sizes[d] for d in sorted(moving)]
    )
    elements = ops.transpose(distinct, [sorted(moving).index(d) for d in moving])
    if window is None:
        positions = _positions(elements.shape, [view.strides[d] for d in moving], view.offset)
        return ops.reshape(ops.scatter(ops.reshape(base, (-1,)), (0,), (positions,), elements), base.shape)
    whole, elements = ops.reshape(base, window.shape), ops.reshape(elements, window.counts)
    if set(window.steps) <= {1}:
        return ops.reshape(ops.update_slice(whole, elements, window.starts), base.shape)
    after = [size - limit for size, limit in zip(window.shape, window.limits, strict=True)]
    gaps = window.starts, after, [step - 1 for step in window.steps]
    covered = ops.pad(ops.full(window.counts, True, "i1"), False, *gaps)
    return ops.reshape(ops.select(covered, ops.pad(elements, 0, *gaps), whole), base.shape)
