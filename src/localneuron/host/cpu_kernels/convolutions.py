"""Express channels-last convolutions, their weight gradients and poolings as calls of CPU kernels."""

import math
import operator
from collections.abc import Sequence
from dataclasses import astuple, replace

import numpy as np

from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import NUMPY_TYPES, Shape, TensorType, itemsize
from localneuron.host.convolution import padded
from localneuron.host.cpu_kernels import views
from localneuron.host.cpu_kernels.base import ceil_div
from localneuron.host.cpu_kernels.depthwise import Depthwise, DepthwiseGradient, Pooling
from localneuron.host.cpu_kernels.formula import Formula
from localneuron.host.cpu_kernels.matmul import Matmul
from localneuron.host.cpu_kernels.operands import folded, in_best_types, narrow, packed_weights
from localneuron.host.cpu_kernels.packing import Pack
from localneuron.host.cpu_kernels.vectors import WORD, Processor
from localneuron.host.cpu_kernels.views import Axis, PhasedWindows, Strided, Windows

_FEWEST_WORDS_IN_RUN = 8


def convolution_call(processor: Processor, node: Node) -> Node | None:
    x, kernel = node.operands
    groups, channels, columns = node.attrs["feature_group_count"], x.shape[-1], node.shape[-1]
    rows, group = node.size // columns, channels // groups
    if groups > 1 and channels == columns and processor.lanes % (2 * group) == 0:
        return _side_by_side(processor, node, group)
    if 1 < groups == channels:
        return None
    is_spread = set(node.attrs["lhs_dilation"]) != {1}
    reads_lines = is_thin(node)
    run = kernel.shape[-2] * (kernel.shape[-3] if reads_lines else 1)
    x, kernel = in_best_types(processor, x, kernel, run)
    packed, phases = packed_weights(processor, kernel, groups), 1
    x, windows = _lines(node, x) if reads_lines else _windows(node, x)
    if is_spread and not reads_lines:
        windows = PhasedWindows(*astuple(windows))
        phases, rows = math.prod(windows.spreads), node.shape[0] * math.prod(windows.positions_in_phase)
    fold = processor.lanes >> (columns // groups - 1).bit_length() if x.dtype == kernel.dtype else 1
    fold = math.gcd(max(fold, 1), packed.shape[2] // windows.taps)
    packed = folded(packed, fold)
    product = Matmul(
        processor,
        batches=phases,
        rows=rows,
        formula=Formula(columns),
        inputs=windows,
        input_dtype=x.dtype,
        run=packed.shape[2] // windows.taps,
        packed_dtype=kernel.dtype,
        packed_batch=(),
        groups=groups,
        fold=fold,
    )
    return product.node([x, packed], node.type)


def _side_by_side(processor: Processor, node: Node, group: int) -> Node:
    """Compute a convolution whose groups are narrower than a vector."""
    x, windows = _windows(node, narrow(node.operands[0]))
    kernel, columns = node.operands[1], node.shape[-1]
    is_paired = processor.multiplies_bf16 and group > 1 and x.dtype == narrow(kernel).dtype == "bf16"
    if is_paired:
        kernel = ops.move_dim(ops.reshape(narrow(kernel), (-1, 2, columns)), 1, 2)
    depthwise = Depthwise(
        processor,
        rows=node.size // columns,
        formula=Formula(columns),
        inputs=windows,
        input_dtype=x.dtype,
        group=group,
        is_paired=is_paired,
    )
    return depthwise.node([x, kernel], node.type)


def pooling_call(processor: Processor, node: Node) -> Node:
    """A padding of the input with the starting value, as in a pooling's gradient, is not stored."""
    (x, start), attrs, ones = node.operands, node.attrs, (1,) * node.rank
    low, spreads = [low for low, _ in attrs.get("padding", [(0, 0)] * node.rank)], ones
    if x.op == "pad" and ops.splat_value(x.operands[1]) == ops.splat_value(start):
        before, after, between = (
            x.attrs[name] for name in ("edge_padding_low", "edge_padding_high", "interior_padding")
        )
        if min(*before, *after) >= 0 and all(x.shape[d] == x.operands[0].shape[d] for d in (0, -1)):
            x, low, spreads = (
                x.operands[0],
                list(map(operator.add, low, before)),
                tuple(n + 1 for n in between),
            )
    steps = (attrs.get(name, ones) for name in ("window_dimensions", "window_strides", "window_dilations"))
    x = narrow(x)
    border = int(np.full(2, ops.splat_value(start), NUMPY_TYPES[x.dtype]).view(np.uint32)[0])
    positions, kernel, strides, dilations, padding, spreads = (
        tuple(values[1:-1]) for values in (node.shape, *steps, low, spreads)
    )
    sizes = x.shape[1:-1], x.shape[-1], positions, kernel
    pooling = Pooling(
        processor,
        rows=node.size // node.shape[-1],
        formula=Formula(node.shape[-1]),
        inputs=Windows(*sizes, strides, dilations, padding, spreads, border),
        input_dtype=x.dtype,
        combiner=attrs["combiner"],
    )
    return pooling.node([x, x], node.type)


def depthwise_gradient_call(processor: Processor, node: Node) -> Node:
    """Compute a depthwise weight gradient, in which strides and dilations swap their roles."""
    x, grad = node.operands
    x, windows = _windows(node, x)
    windows = replace(
        windows,
        positions=grad.shape[1:-1],
        kernel=node.shape[:-2],
        strides=windows.dilations,
        dilations=windows.strides,
    )
    kernel = DepthwiseGradient(processor, grad.size // windows.channels, windows)
    blocks = ops.slice_dim(kernel.node([x, grad], kernel.type), 2, 0, windows.channels)
    return ops.reshape(ops.reduce("add", blocks, [0]), node.shape)


def weight_gradient_call(processor: Processor, node: Node) -> Node:
    """Compute a weight gradient as a matmul for each group, with a row for each tap and input channel."""
    x, grad = map(narrow, node.operands)
    is_paired = processor.multiplies_bf16 and x.dtype == grad.dtype == "bf16" and x.shape[0] > 1
    x = padded(node, _paired_images(x) if is_paired else ops.convert(x, "f32"))
    pairs_halves = is_paired and grad.shape[0] % 2 == 0  # Else the pairs are made before they are packed.
    if not pairs_halves:
        grad = _paired_images(grad) if is_paired else ops.convert(grad, "f32")
    dtype, groups = "bf16" if is_paired else "f32", node.attrs["batch_group_count"]
    channels, columns = node.shape[-2], node.shape[-1] // groups
    # An element is a word here.
    word, strides = WORD // itemsize(dtype), [math.prod(x.shape[d + 1 :]) for d in range(x.rank)]

    def axis(counts: Shape, steps: Sequence[int]) -> Axis:
        return tuple((n, step * apart * word) for n, step, apart in zip(counts, steps, strides, strict=False))

    rows = axis((1, *node.shape[:-1]), (0, *node.attrs["window_strides"], 1))
    *runs, (run, apart) = axis((x.shape[0], *grad.shape[1:-1]), (1, *node.attrs["rhs_dilation"]))
    depth = grad.size // grad.shape[-1], grad.shape[-1]
    stored = "bf16" if pairs_halves else "f32"
    pack = Pack(processor, stored, stored, ((groups, columns),), columns, 1, *depth, pairs_halves)
    product = Matmul(
        processor,
        batches=groups,
        rows=node.size // node.shape[-1],
        formula=Formula(columns),
        inputs=Strided(((groups, channels * word),), views.joined([rows]), views.joined([tuple(runs)])),
        input_dtype=dtype,
        words_apart=apart // word,
        run=run,
        packed_dtype=dtype,
        packed_batch=((groups, 1),),
    )
    by_group = TensorType((groups, *node.shape[:-1], columns), "f32")
    blocks = product.node([x, pack.node([grad], pack.type)], by_group)
    return ops.reshape(ops.move_dim(blocks, 0, node.rank - 1), node.shape)


def _paired_images(x: Node) -> Node:
    """Pack two bf16 elements into each word: one from each half of the batch."""
    half, zeros = ceil_div(x.shape[0], 2), [0] * x.rank
    bits = ops.pad(ops.convert(ops.bitcast(x, "ui16"), "ui32"), 0, zeros, [x.shape[0] % 2, *zeros[1:]])
    return ops.slice_dim(bits, 0, 0, half) | ops.slice_dim(bits, 0, half, 2 * half) * 2**16


def is_thin(node: Node) -> bool:
    is_dense = node.attrs["rhs_dilation"][-1] == node.attrs["feature_group_count"] == 1
    return is_dense and node.operands[0].shape[-1] < _FEWEST_WORDS_IN_RUN


def _lines(node: Node, x: Node) -> tuple[Node, Windows]:
    """Treat the taps along one image line as a single run, for few channels. The padding is made explicit."""
    x, attrs = padded(node, x), node.attrs
    *image, width, channels = x.shape[1:]
    *strides, stride = attrs["window_strides"]
    sizes = (*image, width * channels), 1, node.shape[1:-1], (*node.operands[1].shape[:-3], 1)
    zeros, ones = (0,) * (x.rank - 2), (1,) * (x.rank - 2)
    return x, Windows(*sizes, (*strides, stride * channels), attrs["rhs_dilation"], zeros, ones)


def _unpadded(x: Node) -> tuple[Node, Sequence[int]]:
    """Strip a zero padding from the images of `x`. Return them, and the width of the leading padding."""
    if x.op == "convert":
        inner, border = _unpadded(x.operands[0])
        return (x if inner is x.operands[0] else ops.convert(inner, x.dtype)), border
    if x.op == "pad" and ops.splat_value(x.operands[1]) == 0 and not any(x.attrs["interior_padding"]):
        low, high = x.attrs["edge_padding_low"], x.attrs["edge_padding_high"]
        if min(*low, *high) >= 0 and not any((low[0], low[-1], high[0], high[-1])):
            return x.operands[0], low[1:-1]
    return x, [0] * (x.rank - 2)


def _windows(node: Node, x: Node) -> tuple[Node, Windows]:
    attrs, spreads = node.attrs, node.attrs["lhs_dilation"]
    x, border = _unpadded(x)
    padding = tuple(
        low + more * spread for (low, _), more, spread in zip(attrs["padding"], border, spreads, strict=True)
    )
    sizes = x.shape[1:-1], x.shape[-1], node.shape[1:-1], node.operands[1].shape[:-2]
    return x, Windows(*sizes, attrs["window_strides"], attrs["rhs_dilation"], padding, spreads)
