"""Operators that do no arithmetic: factories, copies, `cat`, `stack`, `flip`, `roll` and padding."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from localneuron.frontends.torch.lowerings.autodiff import linear_backward
from localneuron.frontends.torch.lowerings.registry import aten, decomposes, lowers, opmath, wrap_dim
from localneuron.graph import ops
from localneuron.graph.ir import Node, Operand
from localneuron.graph.types import TensorType, is_float

# Tensors made from nothing but sizes and numbers.


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
def zeros(out: TensorType, *_: Any, **__: Any) -> Node:
    return ops.full(out.shape, 0, out.dtype)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def ones(out: TensorType, *_: Any, **__: Any) -> Node:
    return ops.full(out.shape, 1, out.dtype)


@lowers(aten.full, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill)
def full(out: TensorType, *args: Any, **_: Any) -> Node:
    value: Operand = args[-1]
    return (
        ops.broadcast_to(value, out.shape)
        if isinstance(value, Node)
        else ops.full(out.shape, value, out.dtype)
    )


@lowers(aten.arange)
def arange(out: TensorType, *bounds: float, **_: Any) -> Node:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    is_whole = not is_float(out.dtype)
    steps = ops.iota(out.shape, 0, out.dtype if is_whole else opmath(out.dtype)) * step
    return steps + start if start else steps


# Operators that give a view's elements as a tensor of their own.


@decomposes(aten.copy.default)
def copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return x.clone().copy_(source)


def _copy_of_view(view: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor | list[Tensor]:
    viewed = view(*args, **kwargs)
    return viewed.clone() if isinstance(viewed, Tensor) else [part.clone() for part in viewed]


# PyTorch decomposes the others.
for _op, _view in {
    aten.detach_copy.default: aten.detach.default,
    aten.lift_fresh_copy.default: aten.alias.default,
    aten.select_copy.int: aten.select.int,
    aten.slice_copy.Tensor: aten.slice.Tensor,
    aten.split_copy.Tensor: aten.split.Tensor,
}.items():
    decomposes(_op)(functools.partial(_copy_of_view, _view))


# Joining, padding, flipping and triangles. Views need no lowering: see `lazy/views.py`.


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


# Padding with a tensor's own elements: reflected, replicated or circular.


# Takes a tensor, a dimension and two widths, and gives what goes before it and after it.
Margins = Callable[[Node, int, int, int], tuple[Node, Node]]


def _reflected(x: Node, dim: int, low: int, high: int) -> tuple[Node, Node]:
    last = x.shape[dim] - 1
    before, after = ops.slice_dim(x, dim, 1, 1 + low), ops.slice_dim(x, dim, last - high, last)
    return ops.reverse(before, [dim]), ops.reverse(after, [dim])


def _replicated(x: Node, dim: int, low: int, high: int) -> tuple[Node, Node]:
    def repeated(position: int, count: int) -> Node:
        edge = ops.slice_dim(x, dim, position, position + 1)
        return ops.broadcast_to(edge, (*x.shape[:dim], count, *x.shape[dim + 1 :]))

    return repeated(0, low), repeated(x.shape[dim] - 1, high)


def _wrapped(x: Node, dim: int, low: int, high: int) -> tuple[Node, Node]:
    return ops.slice_dim(x, dim, x.shape[dim] - low, x.shape[dim]), ops.slice_dim(x, dim, 0, high)


def _extended(margins: Margins, x: Node, widths: Sequence[int]) -> Node:
    for dim, low, high in zip(reversed(range(x.rank)), widths[::2], widths[1::2], strict=False):
        before, after = margins(x, dim, max(low, 0), max(high, 0))
        x = ops.concatenate([before, x, after], dim)
    return x


def _cropped(x: Node, widths: Sequence[int]) -> Node:
    """Negative widths crop."""
    crops = [*(min(width, 0) for width in widths), *[0] * (2 * x.rank - len(widths))]
    return ops.pad(x, 0, crops[-2::-2], crops[::-2])


def _pad(margins: Margins, out: TensorType, x: Node, widths: Sequence[int]) -> Node:
    return _cropped(_extended(margins, x, widths), widths)


def _pad_backward(margins: Margins, out: TensorType, grad: Node, x: Node, widths: Sequence[int]) -> Node:
    return linear_backward(functools.partial(_pad, margins), out, grad, widths)


for _mode, _margins in {"reflection": _reflected, "replication": _replicated}.items():
    for _name in (f"{_mode}_pad{rank}d" for rank in (1, 2, 3)):
        lowers(getattr(aten, _name))(functools.partial(_pad, _margins))
        lowers(getattr(aten, f"{_name}_backward"))(functools.partial(_pad_backward, _margins))


@lowers(aten._pad_circular)
def pad_circular(out: TensorType, x: Node, widths: Sequence[int]) -> Node:
    """Unlike the other modes, this one takes its margins from what is left after cropping."""
    return _extended(_wrapped, _cropped(x, widths), widths)


# Checks on values. A NeuronCore has no way to raise an error from a graph, so they record nothing.


@decomposes(aten._assert_async, aten._assert_tensor_metadata)
def skip(*_: object, **__: object) -> None:
    return None
