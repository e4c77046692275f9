"""Spell a convolution in the way that XLA's CPU back end runs fastest."""

import itertools
import math

from localneuron.graph import ops
from localneuron.graph.attributes import ConvDims, DotDims
from localneuron.graph.ir import Node
from localneuron.graph.types import Shape, is_float

_MOST_UNROLLED_TAPS = 64


def channels_last_convolution(node: Node) -> Node | None:
    attrs = node.attrs
    if attrs["batch_group_count"] != 1 or "window_reversal" in attrs:
        return None
    if not all(x.size for x in (node, *node.operands)):
        return ops.full_like(node, 0)
    dims: ConvDims = attrs["dimension_numbers"]
    x = ops.transpose(node.operands[0], (dims.input[0], *dims.input[2:], dims.input[1]))
    kernel = ops.transpose(node.operands[1], (*dims.kernel[2:], dims.kernel[1], dims.kernel[0]))
    order = (dims.output[0], *dims.output[2:], dims.output[1])
    shape = tuple(node.shape[d] for d in order)
    groups, taps = attrs["feature_group_count"], math.prod(kernel.shape[:-2])
    if groups == 1 and taps == 1:
        result = _pointwise(node, x, kernel, shape)
    elif groups == x.shape[-1] > 1 and is_float(node.dtype):
        result = _depthwise(node, x, kernel, shape)
    else:
        last, spatial = node.rank - 1, tuple(range(1, node.rank - 1))
        channels_last = ConvDims((0, last, *spatial), (last, last - 1, *range(last - 1)), (0, last, *spatial))
        result = node.clone((x, kernel), node.type._replace(shape=shape), dimension_numbers=channels_last)
    return ops.transpose(result, ops.inverse_permutation(order))


def _padded(node: Node, x: Node) -> Node:
    low, high = zip((0, 0), *node.attrs["padding"], (0, 0), strict=True)
    return ops.pad(x, 0, low, high, (0, *(step - 1 for step in node.attrs["lhs_dilation"]), 0))


def _under_tap(node: Node, x: Node, tap: tuple[int, ...], shape: Shape) -> Node:
    """The elements of padded `x` that one tap of the kernel meets, one for each output position."""
    starts = (0, *(t * step for t, step in zip(tap, node.attrs["rhs_dilation"], strict=True)), 0)
    strides = (1, *node.attrs["window_strides"], 1)
    counts = (*shape[:-1], x.shape[-1])
    limits = [
        start + (count - 1) * stride + 1 for start, count, stride in zip(starts, counts, strides, strict=True)
    ]
    return ops.slice_(x, starts, limits, strides)


def _pointwise(node: Node, x: Node, kernel: Node, shape: Shape) -> Node:
    picked = _under_tap(node, _padded(node, x), (0,) * (node.rank - 2), shape)
    rows = ops.reshape(picked, (-1, x.shape[-1]))
    product = ops.dot_general(
        rows, ops.reshape(kernel, kernel.shape[-2:]), DotDims((), (), (1,), (0,)), node.dtype
    )
    return ops.reshape(product, shape)


def _depthwise(node: Node, x: Node, kernel: Node, shape: Shape) -> Node:
    """A sum of shifted copies, which fuses into one vector loop. XLA's own runs a channel at a time."""
    x = _padded(node, ops.convert(x, "f32"))
    copies = ops.broadcast_in_dim(x, (*x.shape, shape[-1] // x.shape[-1]), range(x.rank))
    x, kernel = ops.reshape(copies, (*x.shape[:-1], -1)), ops.convert(kernel, "f32")
    taps = kernel.shape[:-2]
    # The last dimensions of a large kernel are unrolled, and a loop steps through the rest.
    split = next(d for d in range(len(taps) + 1) if math.prod(taps[d:]) <= _MOST_UNROLLED_TAPS)
    looped, unrolled = taps[:split], (1,) * split + taps[split:]
    weights = ops.reshape(kernel, (math.prod(looped), -1, shape[-1]))

    def add_taps(total: Node, window: Node, rows: Node) -> Node:
        for index, tap in enumerate(itertools.product(*map(range, unrolled))):
            weight = ops.reshape(ops.slice_dim(rows, 1, index, index + 1), (-1,))
            total = total + _under_tap(node, window, tap, shape) * weight
        return total

    def step(index: Node, total: Node) -> list[Node]:
        starts: list[Node | int] = [0] * x.rank
        sizes = list(x.shape)
        for d, (count, dilation) in enumerate(zip(looped, node.attrs["rhs_dilation"], strict=False)):
            starts[d + 1] = ops.binary("remainder", index / math.prod(looped[d + 1 :]), count) * dilation
            sizes[d + 1] -= (count - 1) * dilation
        rows = ops.dynamic_slice(weights, [index, 0, 0], (1, *weights.shape[1:]))
        return [add_taps(total, ops.dynamic_slice(x, starts, sizes), rows)]

    zeros = ops.full(shape, 0, "f32")
    total = ops.repeat(weights.shape[0], step, [zeros])[0] if looped else add_taps(zeros, x, weights)
    return ops.convert(total, node.dtype)
