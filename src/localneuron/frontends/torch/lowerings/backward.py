"""The backward operators that dominate a training step. The others come from PyTorch's decompositions."""

import itertools
import math
from collections.abc import Sequence

import torch

from localneuron.frontends.torch.lowerings.convolution import Ints, convolution, per_dimension
from localneuron.frontends.torch.lowerings.pointwise import pointwise
from localneuron.frontends.torch.lowerings.reductions import average
from localneuron.frontends.torch.lowerings.registry import aten, decomposes, lowers, opmath, upcast, wrap_dims
from localneuron.graph import ops
from localneuron.graph.attributes import ConvDims
from localneuron.graph.ir import Node
from localneuron.graph.types import Shape, TensorType, finite_range, is_float

Gradients = tuple[Node | None, Node | None, Node | None]  # Of the input, the weight and the bias.

_MAX_UNROLLED_TAPS = 64


def _kernel_gradient(
    x: Node, grad: Node, shape: Shape, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Node:
    """Convolve `x` with `grad` as the kernel, summing over the batch."""
    if not grad.size or not x.size:
        return ops.full(shape, 0, x.dtype)
    spans = zip(grad.shape[2:], stride, shape[2:], dilation, strict=True)
    reach = [(count - 1) * step + (taps - 1) * gap + 1 for count, step, taps, gap in spans]
    swapped = (1, 0, *range(2, x.rank))
    attrs = {
        "dimension_numbers": ConvDims(swapped, swapped, swapped),
        "window_strides": tuple(dilation),
        "padding": tuple(
            (edge, far - size - edge) for edge, far, size in zip(padding, reach, x.shape[2:], strict=True)
        ),
        "lhs_dilation": (1,) * len(stride),
        "rhs_dilation": tuple(stride),
        "feature_group_count": 1,
        "batch_group_count": groups,
    }
    return Node("convolution", (x, grad), TensorType(shape, opmath(x.dtype)), attrs)


@lowers(aten.convolution_backward.default)
def convolution_backward(
    out: Sequence[TensorType | None],
    grad: Node,
    x: Node,
    weight: Node,
    bias_sizes: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> Gradients:
    """The input's gradient is a transposed convolution, and the other way round."""
    stride, padding, dilation = (per_dimension(values, x.rank - 2) for values in (stride, padding, dilation))
    dense, strided = (grad, x) if transposed else (x, grad)
    spans = zip(dense.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    unreached = [(size + 2 * edge - (taps - 1) * gap - 1) % step for size, taps, step, edge, gap in spans]
    if x.size and grad.size:
        extra = [0] if transposed else unreached
        back = convolution(
            x.type, grad, weight, None, stride, padding, dilation, not transposed, extra, groups
        )
        # An output padding that exceeds the stride leaves results that no input had.
        back = ops.slice_(back, [0] * x.rank, x.shape)
    else:
        back = ops.full_like(x, 0)
    results = (
        back,
        _kernel_gradient(dense, strided, weight.shape, stride, padding, dilation, groups),
        ops.reduce("add", upcast(grad), [0, *range(2, grad.rank)]),
    )
    return _wanted_only(wanted, *results)


def _wanted_only(wanted: Sequence[bool], x: Node, weight: Node, bias: Node) -> Gradients:
    return x if wanted[0] else None, weight if wanted[1] else None, bias if wanted[2] else None


@lowers(aten.max_pool2d_with_indices_backward.default)
def max_pool2d_backward(
    out: TensorType,
    grad: Node,
    x: Node,
    taps: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    indices: Node,
) -> Node:
    """Finds the maxima again, tap by tap, which is cheaper than their indices and a scatter."""
    taps, stride, padding, dilation = (per_dimension(v, 2) for v in (taps, stride or taps, padding, dilation))
    if math.prod(taps) > _MAX_UNROLLED_TAPS or not is_float(x.dtype):
        return NotImplemented
    whole = [0] * (x.rank - 2)
    spans = [(count - 1) * step + 1 for count, step in zip(grad.shape[-2:], stride, strict=True)]
    offsets = [
        range(-edge, n * gap - edge, gap) for n, gap, edge in zip(taps, dilation, padding, strict=True)
    ]
    # For each tap, how far its elements lie inside the edges of `x`.
    margins = [
        (starts, [size - at - span for size, at, span in zip(x.shape[-2:], starts, spans, strict=True)])
        for starts in itertools.product(*offsets)
    ]
    values = ops.maximum(upcast(x), finite_range(opmath(x.dtype))[0])  # So that the padding never wins.
    best, winner = ops.full(grad.shape, -math.inf, values.dtype), ops.full(grad.shape, 0, "i32")
    for tap, (low, high) in enumerate(margins):
        window = ops.pad(values, -math.inf, [*whole, *(-n for n in low)], [*whole, *(-n for n in high)])
        under = ops.slice_(window, [0] * x.rank, window.shape, [*(1 for _ in whole), *stride])
        wins = (under > best) | ops.ne(under, under)
        best, winner = ops.select(wins, under, best), ops.select(wins, tap, winner)
    total, gaps = ops.full_like(values, 0), [*whole, *(step - 1 for step in stride)]
    for tap, (low, high) in enumerate(margins):
        share = ops.select(ops.eq(winner, tap), upcast(grad), 0)
        total = total + ops.pad(share, 0, [*whole, *low], [*whole, *high], gaps)
    return total


@lowers(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    out: Sequence[TensorType | None],
    grad: Node,
    x: Node,
    shape: Ints,
    mean: Node,
    inverse_deviation: Node,
    weight: Node | None,
    bias: Node | None,
    wanted: Sequence[bool],
) -> Gradients:
    grad, scale = upcast(grad), upcast(inverse_deviation)
    rows, columns = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    unit = (upcast(x) - upcast(mean)) * scale
    inner = grad if weight is None else grad * ops.convert(weight, grad.dtype)
    back = (inner - average(inner, columns) - unit * average(inner * unit, columns)) * scale
    return _wanted_only(wanted, back, ops.reduce("add", grad * unit, rows), ops.reduce("add", grad, rows))


@lowers(aten._softmax_backward_data.default)
def softmax_backward(out: TensorType, grad: Node, y: Node, dim: int, input_dtype: object) -> Node:
    grad, y = upcast(grad), upcast(y)
    return y * (grad - ops.reduce("add", grad * y, wrap_dims(dim, y.rank), keepdim=True))


@lowers(aten._log_softmax_backward_data.default)
def log_softmax_backward(out: TensorType, grad: Node, y: Node, dim: int, input_dtype: object) -> Node:
    grad = upcast(grad)
    return grad - ops.exp(upcast(y)) * ops.reduce("add", grad, wrap_dims(dim, y.rank), keepdim=True)


@pointwise(aten.gelu_backward.default, operands=2)
def gelu_backward(grad: Node, x: Node, *, approximate: str = "none") -> Node:
    if approximate == "tanh":
        factor = math.sqrt(2 / math.pi)
        inner = ops.unary("tanh", (x + x * x * x * 0.044715) * factor)
        slope = (1 - inner * inner) * (x * x * (3 * 0.044715) + 1) * factor
        return grad * (inner + 1 + x * slope) * 0.5
    density = ops.exp(x * x * -0.5) / math.sqrt(math.tau)
    return grad * ((ops.unary("erf", x * math.sqrt(0.5)) + 1) * 0.5 + x * density)


@decomposes(
    aten.mse_loss_backward.default, aten.smooth_l1_loss_backward.default, aten.huber_loss_backward.default
)
def mean_loss_backward(grad: torch.Tensor, x: torch.Tensor, *rest: object) -> torch.Tensor:
    """Handle an empty input, for which PyTorch's decompositions would divide by zero."""
    return NotImplemented if x.numel() else torch.empty_like(x)
