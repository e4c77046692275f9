"""Convert a mask to the region of a tile that it keeps: a box, and a condition if a box is not enough."""

from typing import Any, NamedTuple

from localneuron import differences
from localneuron.frontends.nki.core.indices import Index, Mask
from localneuron.frontends.nki.core.loop_index import TRUTHS
from localneuron.frontends.nki.core.trace import current
from localneuron.graph.types import Shape
from localneuron.kernels.errors import KernelTypeError
from localneuron.kernels.ir import Affine, Condition

_NOT_RECTANGULAR = differences.NotBuilt(
    "A mask that is no rectangle, on a matmul, a transpose, a scan, a gather or a search",
    "A mask on these is applied by shrinking the operands. Select the elements first, with "
    "`nisa.affine_select`.",
)

Box = tuple[tuple[int, int], ...]  # For each axis, the first position and the one after the last.


class Region(NamedTuple):
    box: Box
    keep: Condition | None = None  # Counted from the box's corner.


NOTHING = Region(())  # Where a region is asked for, None is all of the tile.


def whole(shape: Shape) -> Box:
    return tuple([(0, size) for size in shape])


def form_of(index: Index, shape: Shape) -> Affine:
    """Express an index tile in the axes of `shape`.

    Axes are matched by position. Where integer subscripts have dropped dimensions, they are matched by
    length.
    """
    const, steps = index.const, [0] * len(shape)
    for axis, step in index.axes.terms:
        length = index.shape[axis]
        if index.ndim != len(shape) and shape[axis : axis + 1] != (length,):
            alike = (a for a, size in enumerate(shape) if size == length and (a or not axis) and not steps[a])
            axis = next(alike, axis)
        if axis < len(shape) and shape[axis] > 1:
            steps[axis] += step
        else:
            const += max(step * (length - 1), 0)  # The tile lacks this axis, so any position on it will do.
    return const, tuple(steps)


def extremes(form: Affine, box: Box) -> tuple[int, int]:
    low = high = form[0]
    for step, (first, end) in zip(form[1], box, strict=True):
        a, b = step * first, step * (end - 1)
        low, high = low + min(a, b), high + max(a, b)
    return low, high


def shifted(form: Affine, box: Box) -> Affine:
    return form[0] + sum(step * first for step, (first, _) in zip(form[1], box, strict=True)), form[1]


def condition_of(mask: Mask, shape: Shape, box: Box | None = None) -> Condition:
    return tuple(tuple(shifted(form_of(x, shape), box or whole(shape)) for x in row) for row in mask.rows)


def region_of(mask: Any, shape: Shape) -> Region | None:
    """Return the region that `mask` keeps: None for the whole tile, and `NOTHING` for none of it."""
    if 0 in shape:
        return NOTHING
    if mask is None:
        return None
    if isinstance(mask, TRUTHS):
        return None if mask else NOTHING
    if type(mask) is not Mask:
        raise KernelTypeError(
            f"Unsupported mask of type '{type(mask).__name__}'",
            cause="a mask compares affine expressions of index tiles, loop indices and program ids",
            fix="To choose by a tile's values, use nl.where.",
        )
    if len(mask.rows) != 1:
        return Region(whole(shape), condition_of(mask, shape))
    box, slanted = list(whole(shape)), []
    for index in mask.rows[0]:
        const, steps = form = form_of(index, shape)
        axes = [axis for axis, step in enumerate(steps) if step]
        if len(axes) != 1:
            slanted.append(form)
            continue
        step, (first, end) = steps[axes[0]], box[axes[0]]
        first, end = (
            (max(first, -(const // step)), end) if step > 0 else (first, min(end, const // -step + 1))
        )
        if first >= end:
            return NOTHING
        box[axes[0]] = first, end
    cut, keep = tuple(box), []
    if any(first for first, _ in cut):
        current().masked_starts.add(current().source())
    for form in slanted:
        low, high = extremes(form, cut)
        if high < 0:
            return NOTHING
        if low < 0:
            keep.append(shifted(form, cut))
    return Region(cut, (tuple(keep),)) if keep else None if cut == whole(shape) else Region(cut)


def box_of(mask: Any, shape: Shape, api: str) -> Region | None:
    """Return a mask's region, which must be a box because the result has other axes than the input."""
    region = region_of(mask, shape)
    if region and region.keep:
        raise _NOT_RECTANGULAR.error(
            f"{api} is not built for a mask that is no rectangle",
            cause="each comparison in its mask must bound one axis",
            fix="Select the elements first, with nisa.affine_select.",
        )
    return region


def rows_of(region: Region | None, shape: Shape) -> Region | None:
    """Return the partitions of `region`, with all their elements in a tile of `shape`."""
    if region is None or region is NOTHING:
        return region
    return Region((region.box[0], *whole(shape[1:])))
