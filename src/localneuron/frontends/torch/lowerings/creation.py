"""Tensors made from nothing but sizes and numbers."""

from typing import Any

from localneuron.frontends.torch.lowerings.registry import aten, lowers, opmath
from localneuron.graph import ops
from localneuron.graph.ir import Node, Operand
from localneuron.graph.types import TensorType, is_float


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
def zeros(out: TensorType, *_: Any, **__: Any) -> Node:
    return ops.full(out.shape, 0, out.dtype)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def ones(out: TensorType, *_: Any, **__: Any) -> Node:
    return ops.full(out.shape, 1, out.dtype)


@lowers(aten.full, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill)
def full(out: TensorType, *args: Any, **_: Any) -> Node:
    value: Operand = args[-1]
    return (
        ops.broadcast_to(value, out.shape)
        if isinstance(value, Node)
        else ops.full(out.shape, value, out.dtype)
    )


@lowers(aten.arange)
def arange(out: TensorType, *bounds: float, **_: Any) -> Node:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    is_whole = not is_float(out.dtype)
    steps = ops.iota(out.shape, 0, out.dtype if is_whole else opmath(out.dtype)) * step
    return steps + start if start else steps
