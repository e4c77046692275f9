"""Convolutions, pooling and resizing. Channels come first."""

import math

from localneuron.frontends.mxnet.lowerings.arithmetic import mean
from localneuron.frontends.mxnet.lowerings.registry import (
    Attributes,
    Unbuilt,
    lowers,
    require,
    require_floats,
    require_shape,
)
from localneuron.frontends.mxnet.lowerings.shapes import joined, repeated
from localneuron.graph import ops
from localneuron.graph.ir import Node


def _spatial_rank(attrs: Attributes, x: Node) -> int:
    require(3 <= x.rank <= 5, "it takes 3, 4 or 5 dimensions")
    if not (layout := attrs.text("layout", "NC")).startswith("NC"):
        raise Unbuilt(f"the layout {layout[:20]}")
    return x.rank - 2


def along(vector: Node, x: Node, dim: int, what: str) -> Node:
    """Broadcast `vector` to the shape of `x`, along `dim`."""
    require_shape(vector, [x.shape[dim]], what)
    return ops.broadcast_in_dim(ops.convert(vector, x.dtype), x.shape, [dim])


@lowers("Convolution Convolution_v1")
def _convolution(attrs: Attributes, x: Node, weight: Node, bias: Node | None = None) -> Node:
    rank, groups, filters = _spatial_rank(attrs, x), attrs.count("num_group", 1), attrs.count("num_filter")
    require_floats(x, weight)
    require(not x.shape[1] % groups and not filters % groups, "its groups must divide its channels")
    require_shape(weight, [filters, x.shape[1] // groups, *attrs.sizes("kernel", rank, 1)], "weight")
    padding = [(size, size) for size in attrs.sizes("pad", rank, 0)]
    strides, dilation = attrs.sizes("stride", rank, 1), attrs.sizes("dilate", rank, 1)
    y = ops.convolution(x, weight, strides, padding, kernel_dilation=dilation, groups=groups)
    return y if bias is None else y + along(bias, y, 1, "bias")


def _transposed(
    x: Node, weight: Node, strides: list[int], dilation: list[int], crops: list[tuple[int, int]], groups: int
) -> Node:
    require_floats(x, weight)
    inputs, each, *kernel = weight.shape
    require(inputs == x.shape[1] and not inputs % groups, "its weight and groups must fit its channels")
    grouped = ops.move_dim(ops.reshape(weight, (groups, -1, each, *kernel)), 2, 1)
    flipped = ops.reverse(ops.reshape(grouped, (groups * each, -1, *kernel)), range(2, x.rank))
    reaches = [(size - 1) * step for size, step in zip(kernel, dilation, strict=True)]
    padding = [(reach - low, reach - high) for reach, (low, high) in zip(reaches, crops, strict=True)]
    return ops.convolution(
        x,
        flipped,
        [1] * len(kernel),
        padding,
        input_dilation=strides,
        kernel_dilation=dilation,
        groups=groups,
    )


@lowers("Deconvolution")
def _deconvolution(attrs: Attributes, x: Node, weight: Node, bias: Node | None = None) -> Node:
    rank, groups = _spatial_rank(attrs, x), attrs.count("num_group", 1)
    kernel, strides, dilation = (attrs.sizes(name, rank, 1) for name in ("kernel", "stride", "dilate"))
    require_shape(weight, [x.shape[1], attrs.count("num_filter") // groups, *kernel], "weight")
    pads, extras, targets = (attrs.sizes(name, rank, 0) for name in ("pad", "adj", "target_shape"))
    crops = [(pad, pad - extra) for pad, extra in zip(pads, extras, strict=True)]
    if any(targets):
        each = zip(x.shape[2:], strides, kernel, dilation, targets, strict=True)
        spare = [
            (size - 1) * stride + (taps - 1) * step + 1 - goal for size, stride, taps, step, goal in each
        ]
        require(min(spare) >= 0, "its target_shape is too large")
        crops = [(total - total // 2, total // 2) for total in spare]
    y = _transposed(x, weight, strides, dilation, crops, groups)
    return y if bias is None else y + along(bias, y, 1, "bias")


@lowers("UpSampling")
def _up_sampling(attrs: Attributes, x: Node, *others: Node) -> Node:
    scale = attrs.count("scale")
    require(all(each.rank == 4 for each in (x, *others)), "it takes 4 dimensions")
    if attrs.one_of("sample_type", "nearest bilinear") == "bilinear":
        require(len(others) == 1, "it takes a weight")
        require_shape(others[0], [x.shape[1], 1, *[2 * scale - scale % 2] * 2], "weight")
        return _transposed(x, others[0], [scale] * 2, [1, 1], [(scale // 2, scale // 2)] * 2, x.shape[1])
    scales = [x.shape[2] * scale // each.shape[2] for each in (x, *others)]
    parts = [repeated(repeated(each, 2, n), 3, n) for each, n in zip((x, *others), scales, strict=True)]
    is_joined = attrs.one_of("multi_input_mode", "concat sum") == "concat"
    return joined(parts, 1) if is_joined else sum(parts[1:], parts[0])


@lowers("Pooling Pooling_v1")
def _pooling(attrs: Attributes, x: Node) -> Node:
    rank, kind = _spatial_rank(attrs, x), attrs.one_of("pool_type", "max avg sum lp")
    power = attrs.count("p_value") if kind == "lp" else 1
    if kind in ("avg", "lp"):
        require_floats(x)
    x = x if power == 1 else ops.binary("power", x, power)
    combiner, dims = "maximum" if kind == "max" else "add", list(range(2, x.rank))
    if attrs.flag("global_pool"):
        y = mean(x, dims) if kind == "avg" else ops.reduce(combiner, x, dims, keepdim=True)
        return y if power == 1 else ops.binary("power", y, 1 / power)

    window, strides = ([1, 1, *attrs.sizes(name, rank, 1)] for name in ("kernel", "stride"))
    pads = [0, 0, *attrs.sizes("pad", rank, 0)]
    if (convention := attrs.one_of("pooling_convention", "valid full same")) == "same":
        raise Unbuilt("the pooling_convention same")
    overhangs = []  # Of the last window, beyond the padding.
    for size, taps, stride, pad in zip(x.shape, window, strides, pads, strict=True):
        room = size + 2 * pad - taps
        require(room >= 0, "its kernel is larger than its input")
        overhangs.append(-room % stride if convention == "full" else 0)

    def pooled(x: Node, pads: list[int]) -> Node:
        padding = [(pad, pad + more) for pad, more in zip(pads, overhangs, strict=True)]
        return ops.reduce_window(combiner, x, window, strides, padding)

    y, counts_padding = pooled(x, pads), attrs.flag("count_include_pad", True)
    if kind != "avg":
        return y if power == 1 else ops.binary("power", y, 1 / power)
    if not any(overhangs) and (counts_padding or not any(pads)):
        return y / math.prod(window)
    counted = ops.pad(ops.full((1, 1, *x.shape[2:]), 1, x.dtype), counts_padding, pads, pads)
    return y / pooled(counted, [0] * x.rank)


@lowers("_contrib_AdaptiveAvgPooling2D")
def _adaptive_pooling(attrs: Attributes, x: Node) -> Node:
    require_floats(x)
    sizes = (attrs.wholes("output_size") or [1]) * 2
    require(x.rank == 4 and min(sizes) > 0, "it takes 4 dimensions, and sizes above 0")
    for dim, count in zip((2, 3), sizes, strict=False):
        size = x.shape[dim]
        require(count * size < 2**31, "its output_size is too large")
        row, column = ops.iota((count, size), 0), ops.iota((count, size), 1)
        is_inside = (column >= row * size / count) & (column * count < (row + 1) * size)
        shares = ops.convert(is_inside, x.dtype)
        shares = shares / ops.reduce("add", shares, [1], keepdim=True)
        x = ops.move_dim(ops.reduce("add", ops.unsqueeze(ops.move_dim(x, dim, 3), 3) * shares, [4]), 3, dim)
    return x


@lowers("LRN")
def _local_response(attrs: Attributes, x: Node) -> Node:
    require_floats(x)
    size = attrs.count("nsize")
    require(x.rank == 4 and size % 2, "it takes 4 dimensions and an odd nsize")
    padding = [(0, 0), (size // 2, size // 2), (0, 0), (0, 0)]
    energy = ops.reduce_window("add", x * x, (1, size, 1, 1), (1,) * 4, padding)
    base = attrs.number("knorm", 2) + energy * (attrs.number("alpha", 1e-4) / size)
    return x * ops.binary("power", base, -attrs.number("beta", 0.75))
