"""Layer, group, batch and weight normalization."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from localneuron.frontends.torch.lowerings.reductions import average
from localneuron.frontends.torch.lowerings.registry import aten, decomposes, lowers, upcast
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
    x, dims = upcast(x), range(x.rank - len(shape), x.rank)
    mean = average(x, dims)
    centred = x - mean
    inverse_deviation = ops.rsqrt(average(centred * centred, dims) + eps)
    y = centred * inverse_deviation
    y = y if weight is None else y * ops.convert(weight, y.dtype)
    return y if bias is None else y + ops.convert(bias, y.dtype), mean, inverse_deviation


@lowers(aten.native_group_norm)
def group_norm(
    out: Sequence[TensorType],
    x: Node,
    weight: Node | None,
    bias: Node | None,
    batch: int,
    channels: int,
    positions: int,
    groups: int,
    eps: float,
) -> tuple[Node, Node, Node]:
    """Sums over space before it forms the groups. Reshaping `x` itself would fix its layout."""
    x = upcast(x)

    def group_mean(values: Node) -> Node:
        sums = ops.reshape(ops.reduce("add", values, range(2, x.rank)), (batch, groups, -1))
        return ops.reduce("add", sums, [2]) / (positions * channels // groups)

    def per_channel(statistic: Node) -> Node:
        repeated = ops.broadcast_in_dim(statistic, (batch, groups, channels // groups), [0, 1])
        return ops.reshape(repeated, (batch, channels))

    mean = group_mean(x)
    centred = x - ops.broadcast_in_dim(per_channel(mean), x.shape, [0, 1])
    inverse_deviation = ops.rsqrt(group_mean(centred * centred) + eps)
    scale = per_channel(inverse_deviation)
    scale = scale if weight is None else scale * ops.convert(weight, x.dtype)
    y = centred * ops.broadcast_in_dim(scale, x.shape, [0, 1])
    y = y if bias is None else y + ops.broadcast_in_dim(ops.convert(bias, x.dtype), x.shape, [1])
    return y, mean, inverse_deviation


@decomposes(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """In training this writes to the running statistics, which `native_batch_norm`'s schema does not say."""
    wide = torch.promote_types(x.dtype, torch.float32)
    saved = next(t.dtype for t in (weight, bias, running_mean, x) if t is not None)
    values, per_channel = x.to(wide), (-1, *[1] * (x.dim() - 2))

    def scale_for(inverse_deviation: Tensor) -> Tensor:
        return inverse_deviation if weight is None else inverse_deviation * weight.to(wide)

    if not training:
        if running_mean is None or running_var is None:
            raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
        # The scale and the shift depend on weights alone, so they are computed once, at load.
        scale = scale_for(torch.rsqrt(running_var.to(wide) + eps))
        shift = -running_mean.to(wide) * scale
        y = values * scale.view(per_channel) + (shift if bias is None else shift + bias).view(per_channel)
        return y.to(x.dtype), x.new_empty(0, dtype=saved), x.new_empty(0, dtype=saved)

    dims = [0, *range(2, x.dim())]
    mean = values.mean(dims)
    centred = values - mean.view(per_channel)
    variance = (centred * centred).mean(dims)
    inverse_deviation = torch.rsqrt(variance + eps)
    y = centred * scale_for(inverse_deviation).view(per_channel)
    y = y if bias is None else y + bias.view(per_channel)
    count = math.prod(x.shape[d] for d in dims)
    for running, observed in ((running_mean, mean), (running_var, variance * count / (count - 1))):
        if running is not None:
            running.copy_(running.to(wide) * (1 - momentum) + observed * momentum)
    return y.to(x.dtype), mean.to(saved), inverse_deviation.to(saved)


@decomposes(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    return batch_norm(x, weight, bias, None, None, training, momentum, eps)


@decomposes(aten._batch_norm_with_update.default)
def batch_norm_with_update(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    reserve = x.new_empty(0, dtype=torch.uint8)
    return *batch_norm(x, weight, bias, running_mean, running_var, True, momentum, eps), reserve


@decomposes(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    unit = direction / norms
    along = (grad * unit).sum_to_size(length.shape)
    return (length / norms * (grad - unit * along)).to(direction.dtype), along.to(length.dtype)
