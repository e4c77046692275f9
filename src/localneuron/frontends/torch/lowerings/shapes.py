"""Joining, padding, flipping and triangles. Views need no lowering: see `lazy/views.py`."""

from collections.abc import Sequence

from localneuron.frontends.torch.lowerings.registry import aten, lowers, wrap_dim
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType


@lowers(aten.cat.default)
def cat(out: TensorType, tensors: Sequence[Node], dim: int = 0) -> Node:
    return ops.concatenate(
        [ops.convert(x, out.dtype) for x in tensors if x.size], wrap_dim(dim, len(out.shape))
    )


@lowers(aten.flip)
def flip(out: TensorType, x: Node, dims: Sequence[int]) -> Node:
    return ops.reverse(x, sorted(wrap_dim(d, x.rank) for d in dims)) if x.rank else x


@lowers(aten.constant_pad_nd)
def constant_pad_nd(out: TensorType, x: Node, pad: Sequence[int], value: float = 0) -> Node:
    widths = [*pad, *[0] * (2 * x.rank - len(pad))]
    return ops.pad(x, value, widths[-2::-2], widths[::-2])


@lowers(aten.stack.default)
def stack(out: TensorType, tensors: Sequence[Node], dim: int = 0) -> Node:
    return ops.stack([ops.convert(x, out.dtype) for x in tensors], wrap_dim(dim, len(out.shape)))


@lowers(aten.repeat.default)
def repeat(out: TensorType, x: Node, repeats: Sequence[int]) -> Node:
    sizes = (1,) * (len(repeats) - x.rank) + x.shape
    tiled = [size for pair in zip(repeats, sizes, strict=True) for size in pair]
    return ops.reshape(ops.broadcast_in_dim(ops.reshape(x, sizes), tiled, range(1, len(tiled), 2)), out.shape)


@lowers(aten.roll.default)
def roll(out: TensorType, x: Node, shifts: Sequence[int], dims: Sequence[int] = ()) -> Node:
    x = x if dims and x.rank else ops.reshape(x, (-1,))
    for shift, signed in zip(shifts, dims or [0], strict=True):
        dim = wrap_dim(signed, x.rank)
        cut = -shift % x.shape[dim]
        x = ops.concatenate([ops.slice_dim(x, dim, cut, x.shape[dim]), ops.slice_dim(x, dim, 0, cut)], dim)
    return ops.reshape(x, out.shape)


def diagonal_numbers(shape: Sequence[int]) -> Node:
    """For each element of a matrix, how far above the main diagonal it lies."""
    return ops.iota(shape[-2:], 1) - ops.iota(shape[-2:], 0)


@lowers(aten.tril.default)
def tril(out: TensorType, x: Node, diagonal: int = 0) -> Node:
    return ops.select(diagonal_numbers(x.shape) <= diagonal, x, 0)


@lowers(aten.triu.default)
def triu(out: TensorType, x: Node, diagonal: int = 0) -> Node:
    return ops.select(diagonal_numbers(x.shape) >= diagonal, x, 0)
