"""Rewrite convolutions and poolings into the forms that XLA's CPU back end runs fastest.

A tap is one position of the convolution's kernel, or of the pooling's window.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from localneuron.graph import ops
from localneuron.graph.attributes import ConvDims, DotDims
from localneuron.graph.ir import Node
from localneuron.graph.types import Shape, is_float

MOST_TAPS = 512  # Of a convolution that a CPU kernel takes.
_MOST_UNROLLED_TAPS = 64
_FEWEST_COLUMNS = 16  # That keep a matmul busy.


def channels_last(rank: int) -> ConvDims:
    last, spatial = rank - 1, tuple(range(1, rank - 1))
    return ConvDims((0, last, *spatial), (last, last - 1, *range(last - 1)), (0, last, *spatial))


def summing_images(rank: int) -> ConvDims:
    """Return the dimension numbers of a channels-last convolution's weight gradient."""
    last, spatial = rank - 1, tuple(range(1, rank - 1))
    return ConvDims((last, 0, *spatial), (last, 0, *spatial), (last - 1, last, *range(last - 1)))


def _strided_slice(x: Node, starts: Sequence[int], counts: Sequence[int], steps: Sequence[int]) -> Node:
    limits = [at + (count - 1) * step + 1 for at, count, step in zip(starts, counts, steps, strict=True)]
    return ops.slice_(x, starts, limits, steps)


def channels_last_convolution(node: Node) -> Node | None:
    """Rewrite a convolution as a channels-last one between transposes, if it can be."""
    attrs = node.attrs
    if "window_reversal" in attrs:
        return None
    if not all(x.size for x in (node, *node.operands)):
        return ops.full_like(node, 0)
    dims: ConvDims = attrs["dimension_numbers"]
    if _is_kernel_gradient(node, dims):
        return _kernel_gradient(node, dims)
    if attrs["batch_group_count"] != 1:
        return None
    x = ops.transpose(node.operands[0], (dims.input[0], *dims.input[2:], dims.input[1]))
    kernel = ops.transpose(node.operands[1], (*dims.kernel[2:], dims.kernel[1], dims.kernel[0]))
    order = (dims.output[0], *dims.output[2:], dims.output[1])
    shape = tuple(node.shape[d] for d in order)
    groups, taps = attrs["feature_group_count"], math.prod(kernel.shape[:-2])
    if groups == 1 and taps == 1:
        result = _pointwise(node, x, kernel, shape)
    else:
        type = node.type._replace(shape=shape)
        result = node.clone((x, kernel), type, dimension_numbers=channels_last(node.rank))
    return ops.transpose(result, ops.inverse_permutation(order))


def _is_kernel_gradient(node: Node, dims: ConvDims) -> bool:
    """Whether this is a weight gradient: its window is image-sized, and its result kernel-sized."""
    positions = math.prod(node.shape[d] for d in dims.output[2:])
    is_swapped = dims.input[0] > dims.input[1] and dims.kernel[0] > dims.kernel[1]
    return is_swapped and node.attrs["feature_group_count"] == 1 and positions <= MOST_TAPS


def _kernel_gradient(node: Node, dims: ConvDims) -> Node:
    """Lay a weight gradient out channels-last. It stays one operator if a CPU kernel can take it."""
    x = ops.transpose(node.operands[0], (*dims.input[1:], dims.input[0]))
    grad = ops.transpose(node.operands[1], (*dims.kernel[1:], dims.kernel[0]))
    order = (*dims.output[2:], *dims.output[:2])
    type = node.type._replace(shape=tuple(node.shape[d] for d in order))
    result = node.clone((x, grad), type, dimension_numbers=summing_images(node.rank))
    if math.prod(type.shape[:-2]) == node.attrs["batch_group_count"] == 1:
        # With the outputs first it needs no transpose, if it is in PyTorch's layout.
        (rows,) = _under_weights(result)
        left, right = (ops.reshape(m, (-1, m.shape[-1])) for m in (grad, rows))
        product = ops.dot_general(left, right, DotDims((), (), (0,), (0,)), node.dtype)
        order = (dims.output[1], dims.output[0], *dims.output[2:])
        result = ops.reshape(product, [node.shape[d] for d in order])
    elif math.prod(type.shape[:-2]) == 1:
        result = matmul_for_each_tap(result)
    return ops.transpose(result, ops.inverse_permutation(order))


def sums_images(node: Node) -> bool:
    if node.op != "convolution" or "window_reversal" in node.attrs:
        return False
    dims = node.attrs["dimension_numbers"]
    return dims == summing_images(node.rank) and _is_kernel_gradient(node, dims)


def sums_images_for_few_taps(node: Node) -> bool:
    return sums_images(node) and math.prod(node.shape[:-2]) <= _MOST_UNROLLED_TAPS


def _under_weights(node: Node) -> list[Node]:
    """For each tap of a weight gradient, return the inputs that meet it, one for each output position."""
    x, grad = padded(node, node.operands[0]), node.operands[1]
    counts, steps = (*grad.shape[:-1], x.shape[-1]), (1, *node.attrs["rhs_dilation"], 1)
    taps = itertools.product(*map(range, node.shape[:-2]))
    starts = ((0, *map(operator.mul, tap, node.attrs["window_strides"]), 0) for tap in taps)
    return [_strided_slice(x, start, counts, steps) for start in starts]


def matmul_for_each_tap(node: Node) -> Node:
    """Compute a weight gradient as one matmul for each tap. XLA's convolution is slower here."""
    grad, groups, (inputs, outputs) = node.operands[1], node.attrs["batch_group_count"], node.shape[-2:]

    def summed(columns: Node) -> Node:
        if groups == 1:
            left, right = (ops.reshape(m, (-1, m.shape[-1])) for m in (columns, grad))
            return ops.dot_general(left, right, DotDims((), (), (0,), (0,)), node.dtype)
        if inputs == 1 and outputs == groups:
            products = ops.convert(columns, node.dtype) * ops.convert(grad, node.dtype)
            return ops.unsqueeze(ops.reduce("add", products, range(grad.rank - 1)), 0)
        left, right = (ops.reshape(m, (-1, groups, m.shape[-1] // groups)) for m in (columns, grad))
        blocks = ops.dot_general(left, right, DotDims((1,), (1,), (0,), (0,)), node.dtype)
        return ops.reshape(ops.move_dim(blocks, 0, 1), (inputs, outputs))

    parts = _under_weights(node)
    if groups == 1 and inputs < _FEWEST_COLUMNS:
        parts = [ops.concatenate(parts, grad.rank - 1)]
    return ops.reshape(ops.concatenate([summed(part) for part in parts], 0), node.shape)


def padded(node: Node, x: Node) -> Node:
    low, high = zip((0, 0), *node.attrs["padding"], (0, 0), strict=True)
    return ops.pad(x, 0, low, high, (0, *(step - 1 for step in node.attrs["lhs_dilation"]), 0))


def _under_tap(node: Node, x: Node, tap: tuple[int, ...], shape: Shape) -> Node:
    """Return the elements of padded `x` that one tap multiplies, one for each output position."""
    starts = (0, *(t * step for t, step in zip(tap, node.attrs["rhs_dilation"], strict=True)), 0)
    return _strided_slice(x, starts, (*shape[:-1], x.shape[-1]), (1, *node.attrs["window_strides"], 1))


def _pointwise(node: Node, x: Node, kernel: Node, shape: Shape) -> Node:
    picked = _under_tap(node, padded(node, x), (0,) * (node.rank - 2), shape)
    rows = ops.reshape(picked, (-1, x.shape[-1]))
    product = ops.dot_general(
        rows, ops.reshape(kernel, kernel.shape[-2:]), DotDims((), (), (1,), (0,)), node.dtype
    )
    return ops.reshape(product, shape)


def is_depthwise(node: Node) -> bool:
    if node.op != "convolution" or node.attrs["dimension_numbers"] != channels_last(node.rank):
        return False
    is_plain = is_float(node.dtype) and "window_reversal" not in node.attrs
    return is_plain and node.attrs["feature_group_count"] == node.operands[0].shape[-1] > 1


def shifted_sum(node: Node) -> Node:
    """Compute a depthwise convolution as a sum of shifted slices. XLA runs one channel at a time."""
    (x, kernel), shape = node.operands, node.shape
    x = padded(node, ops.convert(x, "f32"))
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


_MOST_POOLING_TAPS = 27
_FEWEST_ELEMENTS, _FEWEST_CHANNELS = 2**16, 8


def is_plain_pooling(node: Node) -> bool:
    if node.op != "reduce_window" or node.attrs.get("combiner") not in ("add", "maximum"):
        return False
    x, start = node.operands
    if x.dtype != "f32" or not x.size or not node.size or set(node.attrs.get("base_dilations", ())) - {1}:
        return False
    return ops.splat_value(start) == ops.identity_of(node.attrs["combiner"], "f32")


def is_small_pooling(node: Node) -> bool:
    if not is_plain_pooling(node):
        return False
    x, window = node.operands[0], node.attrs["window_dimensions"]
    is_large = x.size >= _FEWEST_ELEMENTS and x.shape[-1] >= _FEWEST_CHANNELS
    return is_large and window[-1] == 1 and math.prod(window) <= _MOST_POOLING_TAPS


def combined_taps(node: Node) -> Node:
    """Compute a small pooling from shifted slices, which XLA fuses into one fast vector loop."""
    attrs, x = node.attrs, node.operands[0]
    ones, combiner = (1,) * x.rank, attrs["combiner"]
    strides, dilations = attrs.get("window_strides", ones), attrs.get("window_dilations", ones)
    low, high = zip(*attrs.get("padding", [(0, 0)] * x.rank), strict=True)
    x = ops.pad(x, ops.identity_of(combiner, "f32"), low, high)

    def under(tap: tuple[int, ...]) -> Node:
        starts = [at * step for at, step in zip(tap, dilations, strict=True)]
        return _strided_slice(x, starts, node.shape, strides)

    taps = itertools.product(*map(range, attrs["window_dimensions"]))
    return functools.reduce(functools.partial(ops.binary, combiner), map(under, taps))
