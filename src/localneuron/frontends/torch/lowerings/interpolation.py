"""`interpolate` and `grid_sample`."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from localneuron.frontends.torch.lowerings.autodiff import linear_backward, pullback
from localneuron.frontends.torch.lowerings.registry import aten, lowers, upcast
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType, finite_range, is_float

# `interpolate`, one dimension at a time.
# Which elements feed each result, and by how much, depends on sizes alone. Those tables are computed here in
# the float type that PyTorch uses for them, so that a position on a boundary falls on the same side.


_MAX_UNROLLED_TAPS = 4
_LARGEST_SMALL_IMAGE = 128  # Height plus width.
CUBIC_SHARPNESS = -0.75


class _Axis(NamedTuple):
    dim: int
    size: int
    results: int
    step: Any  # From one result to the next, in elements. A NumPy float, which sets the precision.
    align_corners: bool

    @property
    def indices(self) -> np.ndarray:
        return np.arange(self.results, dtype=self.step.dtype)

    @property
    def centres(self) -> np.ndarray:
        """Where each result lies, if element i lies at i."""
        return self.step * self.indices if self.align_corners else self.step * (self.indices + 0.5) - 0.5


class _Taps(NamedTuple):
    """A row for each result."""

    positions: np.ndarray
    weights: np.ndarray


def _axes(out: TensorType, x: Node, scales: Sequence[float | None], align_corners: bool) -> Iterator[_Axis]:
    """The last dimension comes first, as it does on the CPU."""
    real = np.float64 if x.dtype == "f64" else np.float32
    for dim in reversed(range(2, x.rank)):
        size, results = x.shape[dim], out.shape[dim]
        scale = scales[dim - 2] if dim - 2 < len(scales) else None
        if align_corners:
            step = real(size - 1) / real(results - 1) if results > 1 else real(0)
        else:
            step = real(1 / scale) if scale and scale > 0 else real(size) / real(results)
        yield _Axis(dim, size, results, step, align_corners)


def _repeated(x: Node, factors: Sequence[int]) -> Node:
    paired = [n for pair in zip(x.shape, factors, strict=True) for n in pair]
    copies = ops.broadcast_in_dim(x, paired, range(0, len(paired), 2))
    return ops.reshape(copies, list(map(operator.mul, x.shape, factors)))


def _picked(x: Node, dim: int, positions: np.ndarray) -> Node:
    """Evenly spaced positions make a slice, which is much faster than a gather."""
    gaps = set(np.diff(positions).tolist()) or {1}
    if len(gaps) == 1 and min(gaps) > 0:
        return ops.slice_dim(x, dim, int(positions[0]), int(positions[-1]) + 1, min(gaps))
    return ops.take(x, dim, ops.literal(positions.astype(np.int32)))


def _nearest(offset: float, out: TensorType, x: Node, sizes: Sequence[int], *scales: float | None) -> Node:
    factors = [1] * x.rank
    # On a small image the CPU ignores the scale factor along a side that stays as it is or doubles.
    is_small_image = x.rank == 4 and not offset and sum(sizes) <= _LARGEST_SMALL_IMAGE
    for axis in _axes(out, x, scales, align_corners=False):
        positions = np.minimum(((axis.indices + offset) * axis.step).astype(np.int64), axis.size - 1)
        factor, rest = divmod(axis.results, axis.size)
        is_rounded = is_small_image and factor <= 2
        if not rest and (is_rounded or np.array_equal(positions, np.arange(axis.results) // factor)):
            factors[axis.dim] = factor
        else:
            x = _picked(x, axis.dim, positions)
    return _repeated(x, factors)


def _linear(axis: _Axis) -> _Taps:
    centres = axis.indices if axis.results == axis.size else np.maximum(axis.centres, 0)
    below = np.minimum(np.floor(centres), axis.size - 1)
    fraction = np.clip(centres - below, 0, 1)
    return _Taps(below[:, None] + np.arange(2), np.stack([1 - fraction, fraction], 1))


def cubic_near(distance: Any, sharpness: float) -> Any:
    """Keys' cubic kernel, for distances up to 1. Takes arrays or nodes."""
    return ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1


def cubic_far(distance: Any, sharpness: float) -> Any:
    """Likewise for distances from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * sharpness


def _cubic_kernel(distance: np.ndarray, sharpness: float = -0.5) -> np.ndarray:
    far = np.where(distance < 2, cubic_far(distance, sharpness), 0)
    return np.where(distance < 1, cubic_near(distance, sharpness), far)


def _cubic(axis: _Axis) -> _Taps:
    below = np.minimum(np.floor(axis.centres), axis.size - 1)
    offsets = np.arange(-1, 3, dtype=below.dtype)
    distances = np.abs(np.clip(axis.centres - below, 0, 1)[:, None] - offsets)
    return _Taps(below[:, None] + offsets, _cubic_kernel(distances, CUBIC_SHARPNESS))


def _antialiased(kernel: Callable[[np.ndarray], np.ndarray], radius: int, axis: _Axis) -> _Taps:
    """When it shrinks, the kernel is stretched to cover all that a result stands for."""
    stretch = max(axis.step, axis.step.dtype.type(1))
    centres, support = (axis.step * (axis.indices + 0.5))[:, None], stretch * radius
    starts = np.maximum(np.trunc(centres - support + 0.5), 0)
    limits = np.minimum(np.trunc(centres + support + 0.5), axis.size)
    taps = min(int((limits - starts).max()), 2 * math.ceil(support) + 1)
    positions = starts + np.arange(max(taps, 1), dtype=starts.dtype)
    weights = np.where(positions < limits, kernel(np.abs(positions - centres + 0.5) / stretch), 0)
    totals = weights.sum(1, keepdims=True)
    return _Taps(np.minimum(positions, limits - 1), weights / np.where(totals == 0, 1, totals))


def _blended(x: Node, dim: int, taps: _Taps) -> Node:
    positions = np.clip(taps.positions, 0, x.shape[dim] - 1).astype(np.int32)

    def weighted(values: Node, weights: np.ndarray) -> Node:
        table = ops.convert(ops.literal(np.ascontiguousarray(weights)), x.dtype)
        return values * ops.broadcast_in_dim(table, values.shape, range(dim, dim + weights.ndim))

    if positions.shape[1] > _MAX_UNROLLED_TAPS:
        return ops.reduce("add", weighted(ops.take(x, dim, ops.literal(positions)), taps.weights), [dim + 1])
    columns = zip(positions.T, taps.weights.T, strict=True)
    terms = (weighted(_picked(x, dim, where), weights) for where, weights in columns if weights.any())
    return functools.reduce(operator.add, terms)


def _interpolate(
    taps_of: Callable[[_Axis], _Taps],
    out: TensorType,
    x: Node,
    sizes: Sequence[int],
    align_corners: bool,
    *scales: float | None,
) -> Node:
    if x.shape == out.shape and taps_of is not _cubic:
        return x
    y = upcast(x) if is_float(x.dtype) else ops.convert(x, "f32")
    for axis in _axes(out, x, scales, align_corners):
        if axis.results != axis.size or taps_of is _cubic:
            y = _blended(y, axis.dim, taps_of(axis))
            # An image of bytes is one again after each pass.
            y = y if is_float(x.dtype) else ops.clamp(ops.floor(y + 0.5), *finite_range(x.dtype))
    return y


def _backward(
    forward: Callable[..., Node],
    out: TensorType,
    grad: Node,
    sizes: Sequence[int],
    _: object,
    *options: object,
) -> Node:
    return linear_backward(forward, out, grad, sizes, *options)


_KERNELS: dict[str, Callable[[_Axis], _Taps]] = {
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": functools.partial(_antialiased, lambda d: np.maximum(1 - d, 0), 1),
    "_upsample_bicubic2d_aa": functools.partial(_antialiased, _cubic_kernel, 2),
    "_upsample_lanczos2d_aa": functools.partial(
        _antialiased, lambda d: np.where(d < 3, np.sinc(d) * np.sinc(d / 3), 0), 3
    ),
}
_RESIZERS: dict[str, Callable[..., Node]] = {
    **{f"upsample_nearest{rank}d": functools.partial(_nearest, 0.0) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": functools.partial(_nearest, 0.5) for rank in (1, 2, 3)},
    **{name: functools.partial(_interpolate, taps_of) for name, taps_of in _KERNELS.items()},
}
for _name, _forward in _RESIZERS.items():
    lowers(getattr(aten, _name).default)(_forward)
    lowers(getattr(aten, f"{_name}_backward").default)(functools.partial(_backward, _forward))


# `grid_sample`: an image or a volume, read at positions that are themselves a tensor.


_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class _Tap(NamedTuple):
    position: Node  # A whole number, as a float. It may lie outside the image.
    weight: Node


def _folded(position: Node, size: int, padding: int, align_corners: bool) -> Node:
    """The position inside the image that stands for one in its padding."""
    if padding == _ZEROS:
        return position
    edge, width = (0, size - 1) if align_corners else (-0.5, size)
    if padding == _REFLECTION and width:
        phase = ops.binary("remainder", ops.absolute(position - edge), 2 * width)
        position = ops.minimum(phase, 2 * width - phase) + edge
    return ops.select(position > 0, ops.minimum(position, size - 1), 0)


def _taps(coordinate: Node, size: int, mode: int, padding: int, align_corners: bool) -> list[_Tap]:
    """`coordinate` runs from -1 to 1 across the image."""
    position = (coordinate + 1) * ((size - 1) / 2) if align_corners else (coordinate + 1) * (size / 2) - 0.5
    if mode != _CUBIC:
        position = _folded(position, size, padding, align_corners)
    if mode == _NEAREST:
        return [_Tap(ops.unary("round_nearest_even", position), ops.full_like(position, 1))]
    below = ops.floor(position)
    past = position - below
    if mode == _LINEAR:
        return [_Tap(below, 1 - past), _Tap(below + 1, past)]
    pieces = (cubic_far, past + 1), (cubic_near, past), (cubic_near, 1 - past), (cubic_far, 2 - past)
    return [
        _Tap(_folded(below + offset, size, padding, align_corners), kernel(distance, CUBIC_SHARPNESS))
        for offset, (kernel, distance) in enumerate(pieces, -1)
    ]


def _weighted(x: Node, taps: Sequence[_Tap]) -> Node:
    """One neighbour's share of each result, with the channels last."""
    shape, sizes = taps[0].position.shape, x.shape[2:]
    within = [(tap.position >= 0) & (tap.position < size) for tap, size in zip(taps, sizes, strict=True)]
    indices = [
        ops.convert(ops.select(ok, tap.position, 0), "i32") for ok, tap in zip(within, taps, strict=True)
    ]
    values = ops.gather(ops.move_dim(x, 1, x.rank - 1), range(x.rank - 1), [ops.iota(shape, 0), *indices])
    inside, weight = (
        ops.broadcast_in_dim(functools.reduce(operator.mul, factors), values.shape, range(len(shape)))
        for factors in (within, [tap.weight for tap in taps])
    )
    return ops.select(inside, values, 0) * weight


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d, aten._grid_sampler_2d_cpu_fallback)
def grid_sample(out: TensorType, x: Node, grid: Node, mode: int, padding: int, align_corners: bool) -> Node:
    if x.dtype != grid.dtype:
        raise RuntimeError(
            f"grid_sampler(): expected input and grid to have same dtype, but input has {x.dtype} and grid "
            f"has {grid.dtype}"
        )
    x, grid, last = upcast(x), upcast(grid), grid.rank - 1
    # The grid lists the width's coordinate first.
    columns = (ops.slice_dim(grid, last, column, column + 1) for column in reversed(range(x.rank - 2)))
    per_dimension = [
        _taps(ops.reshape(column, grid.shape[:-1]), size, mode, padding, align_corners)
        for column, size in zip(columns, x.shape[2:], strict=True)
    ]
    shares = (_weighted(x, taps) for taps in itertools.product(*per_dimension))
    return ops.move_dim(functools.reduce(operator.add, shares), last, 1)


@lowers(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def grid_sample_backward(
    out: object, grad: Node, x: Node, grid: Node, mode: int, padding: int, align_corners: bool, wanted: object
) -> list[Node]:
    return pullback(grid_sample(grad.type, x, grid, mode, padding, align_corners), grad, [x, grid])
