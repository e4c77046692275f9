"""Weight-only quantisation of a Hugging Face model's linear layers, to int8 or fp8."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from localneuron.libraries.decoder import fp8
from localneuron.libraries.decoder.projection import matches_any

_LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: fp8.LARGEST, torch.float8_e5m2: 57344.0}


def quantized(weight: Tensor, dtype: torch.dtype, per_channel: bool) -> tuple[Tensor, Tensor]:
    """Return the quantised weight and its scale, which is [outputs, 1], or [1] for the whole tensor."""
    weight = weight.detach().float()
    peak = weight.abs().amax(-1, keepdim=True) if per_channel else weight.abs().max().reshape(1)
    scale = (peak / _LARGEST[dtype]).clamp(min=torch.finfo(torch.float32).tiny)
    steps = (weight / scale).clamp(-_LARGEST[dtype], _LARGEST[dtype])
    return (steps.round() if dtype == torch.int8 else steps).to(dtype), scale


def quantize_model(
    model: nn.Module, dtype: torch.dtype, per_channel: bool, exempt: Sequence[str] | None
) -> nn.Module:
    """Quantise in place. Only the result's state dict is of use: the model no longer runs."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and not matches_any(name, exempt):
            weight, scale = quantized(
                layer.weight, torch.int8 if dtype == torch.qint8 else dtype, per_channel
            )
            layer.weight, layer.scale = nn.Parameter(weight, False), nn.Parameter(scale, False)
    return model


def quantize_pytorch_model_per_channel_symmetric(
    float_model: nn.Module,
    inplace: bool = False,
    dtype: torch.dtype = torch.qint8,
    modules_to_not_convert: Sequence[str] | None = None,
) -> nn.Module:
    return quantize_model(
        float_model if inplace else copy.deepcopy(float_model), dtype, True, modules_to_not_convert
    )


def quantize_pytorch_model_per_tensor_symmetric(
    float_model: nn.Module,
    inplace: bool = False,
    dtype: torch.dtype = torch.qint8,
    modules_to_not_convert: Sequence[str] | None = None,
) -> nn.Module:
    return quantize_model(
        float_model if inplace else copy.deepcopy(float_model), dtype, False, modules_to_not_convert
    )


def convert_qint8_to_int8_state_dict(state_dict: dict[str, Any]) -> None:
    """Unpack, in place, the layers of a model that PyTorch's own dynamic quantisation has packed."""
    suffix = "_packed_params._packed_params"
    for prefix in [name.removesuffix(suffix) for name in state_dict if name.endswith(suffix)]:
        weight, bias = state_dict.pop(prefix + suffix)
        for name in ("_packed_params.dtype", "zero_point"):
            state_dict.pop(prefix + name, None)
        is_whole = weight.qscheme() == torch.per_tensor_affine
        scale = (
            torch.tensor([weight.q_scale()]) if is_whole else weight.q_per_channel_scales()[:, None].float()
        )
        state_dict.update(
            {f"{prefix}weight": weight.int_repr(), f"{prefix}scale": scale, f"{prefix}bias": bias}
        )
