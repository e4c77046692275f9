"""Activations, softmax and fake quantization."""

import math
from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch.lowerings.pointwise import pointwise
from localneuron.frontends.torch.lowerings.registry import aten, decomposes, lowers, upcast, wrap_dims
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType


@pointwise(aten.relu)
def relu(x: Node) -> Node:
    return ops.maximum(x, 0)


@pointwise(aten.silu)
def silu(x: Node) -> Node:
    return x * ops.unary("logistic", x)


@pointwise(aten.gelu)
def gelu(x: Node, *, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * 0.5 * (ops.unary("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (ops.unary("erf", x * math.sqrt(0.5)) + 1)


@pointwise(aten.hardshrink_backward, aten.softshrink_backward, operands=2)
def shrink_backward(grad: Node, x: Node, bound: float) -> Node:
    return ops.select(ops.absolute(x) <= bound, 0, grad)


@decomposes(aten.rrelu_with_noise.default)
def rrelu_with_noise(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
) -> Tensor:
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2)
    noise.copy_(torch.where(x <= 0, torch.empty_like(x).uniform_(lower, upper, generator=generator), 1))
    return x * noise


@decomposes(aten.rrelu_with_noise_.default)
def rrelu_with_noise_(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.copy_(rrelu_with_noise(x, *args, **kwargs))


def _below_maximum(x: Node, dims: tuple[int, ...]) -> Node:
    return x - ops.reduce("maximum", x, dims, keepdim=True)


@lowers(aten._softmax)
def softmax(out: TensorType, x: Node, dim: int, half_to_float: bool) -> Node:
    dims = wrap_dims(dim, x.rank)
    powers = ops.exp(_below_maximum(upcast(x), dims))
    return powers * (1 / ops.reduce("add", powers, dims, keepdim=True))


@lowers(aten._safe_softmax)
def safe_softmax(out: TensorType, x: Node, dim: int, dtype: object = None) -> Node:
    """Attention's softmax, in which a row that is masked all through gives zeros."""
    x, dims = upcast(ops.convert(x, out.dtype)), wrap_dims(dim, x.rank)
    largest = ops.reduce("maximum", x, dims, keepdim=True)
    powers = ops.exp(x - ops.select(ops.eq(largest, -math.inf), 0, largest))
    total = ops.reduce("add", powers, dims, keepdim=True)
    return powers * ops.select(ops.eq(total, 0), 0, 1 / total)


@lowers(aten._log_softmax)
def log_softmax(out: TensorType, x: Node, dim: int, half_to_float: bool) -> Node:
    dims = wrap_dims(dim, x.rank)
    shifted = _below_maximum(upcast(x), dims)
    return shifted - ops.log(ops.reduce("add", ops.exp(shifted), dims, keepdim=True))


@decomposes(aten.fake_quantize_per_tensor_affine_cachemask.default)
def fake_quantize(
    x: Tensor, scale: Tensor | float, zero_point: Tensor | int, lowest: int, highest: int
) -> tuple[Tensor, Tensor]:
    """Also tells which elements were within range, and so get a gradient."""
    if lowest > highest:
        raise RuntimeError("`quant_min` should be less than or equal to `quant_max`.")
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scale = scale if isinstance(scale, Tensor) else wide.new_full((), scale)
    level = torch.round(wide * (1 / scale)) + zero_point
    is_within = (level >= lowest) & (level <= highest)
    return ((level.clamp(lowest, highest) - zero_point) * scale).to(x.dtype), is_within


@decomposes(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def fake_quantize_if_enabled(
    x: Tensor, scale: Tensor, zero_point: Tensor, enabled: Tensor, lowest: int, highest: int
) -> tuple[Tensor, Tensor]:
    rounded, is_within = fake_quantize(x, scale.reshape(()), zero_point.reshape(()), lowest, highest)
    is_off = enabled.reshape(()) == 0
    return torch.where(is_off, x, rounded), is_within | is_off


@decomposes(aten.fake_quantize_per_channel_affine_cachemask.default)
def fake_quantize_channels(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, lowest: int, highest: int
) -> tuple[Tensor, Tensor]:
    if not scale.shape == zero_point.shape == (x.size(axis),):
        raise RuntimeError("dimensions of scale and zero-point are not consistent with input tensor")
    shape = [-1 if d == axis % x.dim() else 1 for d in range(x.dim())]
    return fake_quantize(x, scale.view(shape), zero_point.view(shape), lowest, highest)
