"""Max and average pooling: sliding, adaptive and fractional.

The indices of maxima are a computation apart from the maxima, which is dropped when nothing uses them.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from localneuron.frontends.torch.lowerings.autodiff import linear_backward
from localneuron.frontends.torch.lowerings.convolution import Ints, per_dimension
from localneuron.frontends.torch.lowerings.registry import aten, lowers, upcast
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType

_BEYOND_ANY_INDEX = 2**31 - 1


class _Sliding(NamedTuple):
    """Evenly spaced windows along one dimension."""

    size: int
    results: int
    taps: int
    stride: int
    padding: int = 0
    dilation: int = 1

    @property
    def edges(self) -> tuple[int, int]:
        """With `ceil_mode`, the last window reaches past the padding."""
        reach = (self.results - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        return self.padding, max(reach - self.size - self.padding, 0)

    @property
    def positions(self) -> np.ndarray:
        """A row for each window. Positions in the padding are out of range."""
        starts = np.arange(self.results) * self.stride - self.padding
        return starts[:, None] + np.arange(self.taps) * self.dilation

    def covered(self, margin: int) -> np.ndarray:
        return (self.positions >= -margin) & (self.positions < self.size + margin)

    def table(self) -> Node:
        """The positions, with a window's first element in place of any padding."""
        inside = self.covered(0)
        first = np.take_along_axis(self.positions, inside.argmax(1, keepdims=True), 1).clip(0, self.size - 1)
        return ops.literal(np.where(inside, self.positions, first).astype(np.int32))


def _sliding(
    rank: int, x: Node, out: TensorType, taps: Ints, stride: Ints, padding: Ints, dilation: Ints = (1,)
) -> list[_Sliding]:
    options = (per_dimension(values, rank) for values in (taps, stride or taps, padding, dilation))
    return list(map(_Sliding, x.shape[-rank:], out.shape[-rank:], *options))


def _slide(combiner: str, x: Node, windows: Sequence[_Sliding]) -> Node:
    every = [*(_Sliding(size, size, 1, 1) for size in x.shape[: x.rank - len(windows)]), *windows]
    pooled = [d for d, window in enumerate(every) if (window.taps, window.results) != (1, window.size)]
    if all((every[d].taps, every[d].results, every[d].padding) == (x.shape[d], 1, 0) for d in pooled):
        return ops.reduce(combiner, x, pooled, keepdim=True)
    _, _, taps, strides, _, dilations = zip(*every, strict=True)
    return ops.reduce_window(combiner, x, taps, strides, [window.edges for window in every], dilations)


def _maximum_indices(x: Node, tables: Sequence[Node]) -> Node:
    """Where in its plane each window has its first maximum, or its last NaN.

    Each table lists the positions of the windows along one of the last dimensions.
    """
    leading = x.rank - len(tables)
    plane = x.shape[leading:]
    indices = ops.broadcast_to(ops.reshape(ops.iota((math.prod(plane),), 0), plane), x.shape)
    for dim, table in reversed(list(enumerate(tables, leading))):
        values, indices = ops.take(x, dim, table), ops.take(indices, dim, table)
        x, indices = _best_of(values, indices, [dim + 1])
    return indices


def _best_of(values: Node, indices: Node, dims: Sequence[int]) -> tuple[Node, Node]:
    largest = ops.reduce("maximum", values, dims, keepdim=True)
    first = ops.reduce("minimum", ops.select(ops.eq(values, largest), indices, _BEYOND_ANY_INDEX), dims)
    last_nan = ops.reduce("maximum", ops.select(ops.ne(values, values), indices, -1), dims)
    return ops.reshape(largest, first.shape), ops.select(last_nan < 0, first, last_nan)


def _max_pool(
    rank: int,
    out: Sequence[TensorType],
    x: Node,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> tuple[Node, Node]:
    windows = _sliding(rank, x, out[0], kernel_size, stride, padding, dilation)
    return _slide("maximum", x, windows), _maximum_indices(x, [window.table() for window in windows])


lowers(aten.max_pool2d_with_indices)(functools.partial(_max_pool, 2))
lowers(aten.max_pool3d_with_indices)(functools.partial(_max_pool, 3))


def _avg_pool(
    rank: int,
    out: TensorType,
    x: Node,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Node:
    windows = _sliding(rank, x, out, kernel_size, stride, padding)
    total = _slide("add", upcast(x), windows)
    if divisor_override:
        return total / divisor_override
    counts = [window.covered(window.padding if count_include_pad else 0).sum(1) for window in windows]
    return total / _outer_product(counts, total)


lowers(aten.avg_pool2d)(functools.partial(_avg_pool, 2))
lowers(aten.avg_pool3d)(functools.partial(_avg_pool, 3))


def _avg_pool_backward(rank: int, out: TensorType, grad: Node, x: Node, *options: object) -> Node:
    return linear_backward(functools.partial(_avg_pool, rank), out, grad, *options)


lowers(aten.avg_pool2d_backward)(functools.partial(_avg_pool_backward, 2))
lowers(aten.avg_pool3d_backward)(functools.partial(_avg_pool_backward, 3))


def _outer_product(counts: Sequence[np.ndarray], like: Node) -> Node:
    """The size of each window, from its lengths along the last dimensions."""
    product = ops.full_like(like, math.prod(int(count[0]) for count in counts if not np.ptp(count)))
    for dim, count in enumerate(counts, like.rank - len(counts)):
        if np.ptp(count):
            lengths = ops.convert(ops.literal(count.astype(np.int32)), like.dtype)
            product = product * ops.broadcast_in_dim(lengths, like.shape, [dim])
    return product


def _adaptive_windows(size: int, results: int) -> tuple[Node, np.ndarray]:
    """A table in which short windows repeat their last position, and the length of each."""
    index = np.arange(results)
    starts, limits = index * size // results, -(-(index + 1) * size // results)
    positions = starts[:, None] + np.arange((limits - starts).max())
    return ops.literal(np.minimum(positions, limits[:, None] - 1).astype(np.int32)), limits - starts


def _adaptive(combiner: str, x: Node, sizes: Ints) -> Node:
    pairs = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    steps = [1 if size % results else size // results for size, results in pairs]
    even = [_Sliding(size, size // step, step, step) for (size, _), step in zip(pairs, steps, strict=True)]
    x = _slide(combiner, x, even)
    for dim, (size, results) in enumerate(pairs, x.rank - len(sizes)):
        if size % results:
            table, lengths = _adaptive_windows(size, results)
            values = ops.take(x, dim, table)
            if combiner == "add":
                counted = ops.literal(np.arange(table.shape[1]) < lengths[:, None])
                values = ops.select(ops.broadcast_in_dim(counted, values.shape, [dim, dim + 1]), values, 0)
            x = ops.reduce(combiner, values, [dim + 1])
    return x


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_avg_pool(out: TensorType, x: Node, sizes: Ints) -> Node:
    total = _adaptive("add", upcast(x), sizes)
    lengths = [length for _, length in map(_adaptive_windows, x.shape[-len(sizes) :], sizes)]
    return total / _outer_product(lengths, total)


def _adaptive_avg_pool_backward(rank: int, out: TensorType, grad: Node, x: Node) -> Node:
    return linear_backward(adaptive_avg_pool, out, grad, grad.shape[-rank:])


lowers(aten._adaptive_avg_pool2d_backward)(functools.partial(_adaptive_avg_pool_backward, 2))
lowers(aten._adaptive_avg_pool3d_backward)(functools.partial(_adaptive_avg_pool_backward, 3))


@lowers(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(out: Sequence[TensorType], x: Node, sizes: Ints) -> tuple[Node, Node]:
    tables = [table for table, _ in map(_adaptive_windows, x.shape[-len(sizes) :], sizes)]
    return _adaptive("maximum", x, sizes), _maximum_indices(x, tables)


def _fractional_starts(samples: Node, size: int, results: int, taps: int) -> Node:
    """For each sample, where its windows start. PyTorch does this arithmetic in the tensor's own type."""
    shape, dtype = (*samples.shape, results), samples.dtype

    def rounded(x: Node) -> Node:
        return upcast(ops.convert(x, dtype))

    offset = ops.broadcast_to(ops.unsqueeze(upcast(samples), samples.rank), shape)
    index = ops.iota(shape, samples.rank)
    spacing = rounded(rounded(ops.full((), size - taps, offset.dtype)) / max(results - 1, 1))
    scaled = rounded(rounded(ops.convert(index, offset.dtype) + offset) * spacing)
    starts = ops.convert(scaled, "i32") - ops.convert(rounded(offset * spacing), "i32")
    return ops.select(index < results - 1, ops.minimum(starts, size - taps), size - taps)


@lowers(aten.fractional_max_pool2d, aten.fractional_max_pool3d)
def fractional_max_pool(
    out: Sequence[TensorType], x: Node, kernel_size: Ints, sizes: Ints, samples: Node
) -> tuple[Node, Node]:
    rank = len(sizes)
    plane = x.shape[-rank:]
    planes = ops.reshape(x, (-1, *plane))
    samples = ops.slice_dim(ops.reshape(samples, (-1, rank)), 0, 0, planes.shape[0])
    shape = (planes.shape[0], *sizes, *kernel_size)
    positions, indices = [], ops.full(shape, 0, "i32")
    for d in range(rank):
        column = 1 - d if rank == 2 else d  # In two dimensions the width's sample comes first.
        own = ops.reshape(ops.slice_dim(samples, 1, column, column + 1), (-1,))
        starts = _fractional_starts(own, plane[d], sizes[d], kernel_size[d])
        positions.append(ops.broadcast_in_dim(starts, shape, [0, 1 + d]) + ops.iota(shape, 1 + rank + d))
        indices = indices * plane[d] + positions[-1]
    values = ops.gather(planes, range(rank + 1), [ops.iota(shape, 0), *positions])
    largest, where = _best_of(values, indices, range(1 + rank, len(shape)))
    return ops.reshape(largest, out[0].shape), ops.reshape(where, out[0].shape)


def _placed(rank: int, out: TensorType, x: Node, indices: Node, combiner: str) -> Node:
    """Zeros, with each element of `x` at its index in its plane of `rank` dimensions."""
    planes = math.prod(x.shape[:-rank])
    rows, columns = ops.reshape(x, (planes, -1)), ops.reshape(indices, (planes, -1))
    zeros = ops.full((planes, math.prod(out.shape[-rank:])), 0, x.dtype)
    placed = ops.scatter(zeros, (0, 1), [ops.iota(rows.shape, 0), columns], rows, combiner)
    return ops.reshape(placed, out.shape)


@lowers(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(out: TensorType, x: Node, indices: Node, sizes: Ints, *_: Ints) -> Node:
    return _placed(len(sizes), out, x, indices, "replace")


def _max_pool_backward(rank: int, out: TensorType, grad: Node, *rest: Node) -> Node:
    """Whatever the windows were, the last argument holds the indices of their maxima."""
    return _placed(rank, out, upcast(grad), rest[-1], "add")


lowers(aten.adaptive_max_pool2d_backward, aten.fractional_max_pool2d_backward)(
    functools.partial(_max_pool_backward, 2)
)
lowers(aten.max_pool3d_with_indices_backward, aten.adaptive_max_pool3d_backward)(
    functools.partial(_max_pool_backward, 3)
)
