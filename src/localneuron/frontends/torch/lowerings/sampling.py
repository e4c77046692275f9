"""`grid_sample`: an image or a volume, read at positions that are themselves a tensor."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from localneuron.frontends.torch.lowerings.differentiation import pullback
from localneuron.frontends.torch.lowerings.registry import aten, lowers, widened
from localneuron.frontends.torch.lowerings.resizing import CUBIC_SHARPNESS, cubic_far, cubic_near
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType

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
    x, grid, last = widened(x), widened(grid), grid.rank - 1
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
