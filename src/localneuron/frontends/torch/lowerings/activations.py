"""Activations and softmax."""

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
