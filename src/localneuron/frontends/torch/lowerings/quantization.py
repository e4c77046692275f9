"""Fake quantization, which rounds floats to an integer grid and leaves them floats."""

import torch
from torch import Tensor

from localneuron.frontends.torch.lowerings.registry import aten, decomposes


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
