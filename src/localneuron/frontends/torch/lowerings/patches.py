"""`unfold` and `fold`: an image as columns of sliding patches, and back."""

import functools
import math
import operator

from localneuron.frontends.torch.lowerings.convolution import Ints
from localneuron.frontends.torch.lowerings.registry import aten, lowers, widened
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType


def _span(size: int, taps: int, dilation: int, stride: int) -> int:
    """From the first position that one tap meets to just past its last, in a padded dimension."""
    return (size - (taps - 1) * dilation - 1) // stride * stride + 1


@lowers(aten.im2col)
def im2col(out: TensorType, x: Node, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Node:
    x = ops.pad(ops.reshape(x, (-1, *x.shape[-2:])), 0, (0, *padding), (0, *padding))
    for d in range(2):
        # Each pass puts its taps after those of the one before, and ahead of both image dimensions.
        dim = x.rank - 2 + d
        span = _span(x.shape[dim], kernel_size[d], dilation[d], stride[d])
        starts = range(0, kernel_size[d] * dilation[d], dilation[d])
        x = ops.stack([ops.slice_dim(x, dim, start, start + span, stride[d]) for start in starts], 1 + d)
    return ops.reshape(x, out.shape)


def _spread(x: Node, dim: int, start: int, stride: int, size: int) -> Node:
    """The inverse of a strided slice, with zeros between."""
    after = size - start - (x.shape[dim] - 1) * stride - 1
    return ops.pad(x, 0, *([n * (d == dim) for d in range(x.rank)] for n in (start, after, stride - 1)))


@lowers(aten.col2im)
def col2im(
    out: TensorType, x: Node, sizes: Ints, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Node:
    padded = [size + 2 * edge for size, edge in zip(sizes, padding, strict=True)]
    counts = [_span(padded[d], kernel_size[d], dilation[d], stride[d]) - 1 for d in range(2)]
    counts = [count // step + 1 for count, step in zip(counts, stride, strict=True)]
    x = ops.reshape(widened(x), (math.prod(out.shape[:-2]), *kernel_size, *counts))
    for d in range(2):
        taps = (ops.slice_dim(x, 1 + d, tap, tap + 1) for tap in range(kernel_size[d]))
        placed = (_spread(part, 3 + d, i * dilation[d], stride[d], padded[d]) for i, part in enumerate(taps))
        x = functools.reduce(operator.add, placed)
    margins = (0, 0, 0, -padding[0], -padding[1])
    return ops.reshape(ops.pad(x, 0, margins, margins), out.shape)
