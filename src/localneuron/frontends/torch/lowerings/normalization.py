"""Normalisation layers."""

from collections.abc import Sequence

from localneuron.frontends.torch.lowerings.reductions import average
from localneuron.frontends.torch.lowerings.registry import aten, lowers, widened
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType


@lowers(aten.native_layer_norm)
def layer_norm(
    out: Sequence[TensorType],
    x: Node,
    shape: Sequence[int],
    weight: Node | None,
    bias: Node | None,
    eps: float,
) -> tuple[Node, Node, Node]:
    x, dims = widened(x), range(x.rank - len(shape), x.rank)
    mean = average(x, dims)
    centred = x - mean
    inverse_deviation = ops.rsqrt(average(centred * centred, dims) + eps)
    y = centred * inverse_deviation
    y = y if weight is None else y * ops.convert(weight, y.dtype)
    return y if bias is None else y + ops.convert(bias, y.dtype), mean, inverse_deviation
