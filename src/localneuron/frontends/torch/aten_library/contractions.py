"""Kernels for reductions, matmuls and convolutions. Narrow floats are summed in fp32, and rounded once."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from localneuron.frontends.torch import private
from localneuron.frontends.torch.aten_library.elementwise import WIDE_UNSIGNED, Maker
from localneuron.frontends.torch.aten_library.movement import padded
from localneuron.frontends.torch.dtypes import TORCH_DTYPES
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import is_float, is_narrow_float
from localneuron.host.interpreter import Kernel

Ints = Sequence[int]

_MOST_TAPS = 32  # In one dimension of a window.
# `torch.mm` calls MKL, which has half of oneDNN's speed on AMD's CPUs, since it uses no AVX-512 there.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
_FEWEST_FOR_ONEDNN = 2**21  # Multiplications.
_REDUCTIONS: dict[str, Kernel] = {
    "add": lambda x, dims: x.sum(dims, dtype=x.dtype),
    "and": torch.all,
    "maximum": torch.amax,
    "minimum": torch.amin,
    "or": torch.any,
}
_COMBINERS: dict[str, Kernel] = {
    "add": torch.add,
    "and": torch.logical_and,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "or": torch.logical_or,
}


def _types(node: Node) -> tuple[torch.dtype, torch.dtype]:
    """Return the type to compute in, and that of the result."""
    return TORCH_DTYPES["f32" if is_narrow_float(node.dtype) else node.dtype], TORCH_DTYPES[node.dtype]


def _plain_combiner(node: Node) -> str | None:
    combiner = node.attrs.get("combiner")
    is_known = combiner in _COMBINERS and (combiner in ("and", "or")) == (node.dtype == "i1")
    return combiner if is_known and node.dtype not in WIDE_UNSIGNED else None


def _reduce(node: Node) -> Kernel | None:
    combiner, dims, (wide, dtype) = _plain_combiner(node), node.attrs["dimensions"], _types(node)
    if combiner is None or not dims:
        return None
    reduce, combine = _REDUCTIONS[combiner], _COMBINERS[combiner]
    return lambda x, start: combine(reduce(x.to(wide), dims), start.to(wide)).to(dtype)


def _reduce_window(node: Node) -> Kernel | None:
    combiner, attrs, (wide, dtype) = _plain_combiner(node), node.attrs, _types(node)
    if (
        combiner is None
        or "base_dilations" in attrs
        or max(attrs["window_dimensions"], default=99) > _MOST_TAPS
    ):
        return None
    if ops.splat_value(node.operands[1]) != ops.identity_of(combiner, node.dtype):
        return None
    windows = [attrs[f"window_{name}"] for name in ("dimensions", "strides", "dilations")]

    def kernel(x: Tensor, start: Tensor) -> Tensor:
        x = padded(x.to(wide), start.to(wide), *zip(*attrs["padding"], strict=True))
        for dim, (count, taps, stride, gap) in enumerate(zip(node.shape, *windows, strict=True)):
            span, before = (count - 1) * stride + 1, (slice(None),) * dim
            shifted = [x[*before, tap * gap : tap * gap + span : stride] for tap in range(taps)]
            x = functools.reduce(_COMBINERS[combiner], shifted)
        return x.to(dtype)

    return kernel


def _onednn_matmul(x: Tensor, y: Tensor) -> Tensor:
    """It reads a matrix by rows or by columns, and with no other strides."""
    return private.onednn_matmul(x.contiguous(), y if y.t().is_contiguous() else y.contiguous())


def _dot(node: Node) -> Kernel | None:
    if not is_float(node.dtype):
        return None
    (left, right), dims, (wide, dtype) = node.operands, node.attrs["dot_dimension_numbers"], _types(node)
    rows, columns = dims.free(0, left.rank), dims.free(1, right.rank)
    orders = (*dims.batch(0), *rows, *dims.contracting(0)), (*dims.batch(1), *dims.contracting(1), *columns)
    batch = [math.prod(left.shape[d] for d in dims.batch(0))] if dims.batch(0) else []
    summed = math.prod(left.shape[d] for d in dims.contracting(0))
    is_for_onednn = _HAS_ONEDNN and wide == torch.float32 and node.size * summed >= _FEWEST_FOR_ONEDNN
    multiply: Kernel = torch.bmm if batch else _onednn_matmul if is_for_onednn else torch.mm

    def kernel(x: Tensor, y: Tensor) -> Tensor:
        x = x.to(wide).permute(orders[0]).reshape(*batch, -1, summed)
        y = y.to(wide).permute(orders[1]).reshape(*batch, summed, -1)
        return multiply(x, y).view(node.shape).to(dtype)

    return kernel


def _with_edges(x: Tensor, edges: Sequence[Ints], dilation: Ints | None = None) -> Tensor:
    low, high = ([0, 0, *side] for side in zip(*edges, strict=True))
    return padded(x, x.new_zeros(()), low, high, dilation and [0, 0, *(step - 1 for step in dilation)])


def _forward(x: Tensor, kernel: Tensor, node: Node) -> Tensor:
    attrs, zeros = node.attrs, [0] * (node.rank - 2)
    strides, gaps, spread = attrs["window_strides"], attrs["rhs_dilation"], attrs["lhs_dilation"]
    edges, groups = attrs["padding"], attrs["feature_group_count"]
    if max(spread) > 1 and max(strides) == 1:  # A transposed convolution multiplies none of the zeros.
        kernel = (
            kernel.flip(list(range(2, node.rank))).unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        )
        whole = torch.convolution(x, kernel, None, spread, zeros, gaps, True, zeros, groups)
        reach = [(taps - 1) * gap for taps, gap in zip(kernel.shape[2:], gaps, strict=True)]
        return _with_edges(whole, [(a - far, b - far) for (a, b), far in zip(edges, reach, strict=True)])
    even = [max(min(pair), 0) for pair in edges]
    x = _with_edges(x, [(a - both, b - both) for (a, b), both in zip(edges, even, strict=True)], spread)
    return torch.convolution(x, kernel, None, strides, even, gaps, False, zeros, groups)


def _as_kernel_gradient(x: Tensor, grad: Tensor, node: Node) -> Tensor:
    """Compute a convolution whose kernel is as large as an image, for which PyTorch has another routine."""
    attrs, zeros = node.attrs, [0] * (node.rank - 2)
    strides, gaps, groups = attrs["rhs_dilation"], attrs["window_strides"], attrs["batch_group_count"]
    features, count, *taps = (node.shape[d] for d in attrs["dimension_numbers"].output)
    spans = zip(grad.shape[2:], strides, taps, gaps, strict=True)
    reach = [(size - 1) * stride + (n - 1) * gap + 1 for size, stride, n, gap in spans]
    edges = [
        (a, far - size - a) for (a, _), far, size in zip(attrs["padding"], reach, x.shape[2:], strict=True)
    ]
    x, like = _with_edges(x.transpose(0, 1), edges), x.new_empty(count, features, *taps)
    return torch.ops.aten.convolution_backward.default(
        grad.transpose(0, 1), x, like, None, strides, zeros, gaps, False, zeros, groups, (False, True, False)
    )[1].transpose(0, 1)


def _convolution(node: Node) -> Kernel | None:
    attrs, (wide, dtype) = node.attrs, _types(node)
    dims, is_grouped = attrs["dimension_numbers"], attrs["batch_group_count"] > 1
    if not is_float(node.dtype) or not 3 <= node.rank <= 5 or "window_reversal" in attrs:
        return None
    is_plain = attrs["feature_group_count"] == 1 and max(attrs["lhs_dilation"]) == 1
    if is_grouped and not is_plain:
        return None
    sums_images = is_grouped or (is_plain and dims.input[:2] == (1, 0))
    convolve, back = _as_kernel_gradient if sums_images else _forward, ops.inverse_permutation(dims.output)

    def kernel(x: Tensor, y: Tensor) -> Tensor:
        result = convolve(x.to(wide).permute(dims.input), y.to(wide).permute(dims.kernel), node)
        return result.permute(back).to(dtype)

    return kernel


MAKERS: dict[str, Maker] = {
    "convolution": _convolution,
    "dot_general": _dot,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
}
