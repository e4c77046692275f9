"""Move nested values between the host and the device."""

from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch import unbuilt
from localneuron.frontends.torch.training import devices, nested, steps


def moved(tensor: Tensor, device: devices.Device) -> Tensor:
    """A copy on `device` that has no history. A parameter stays a parameter."""
    data = tensor.detach().to(device)
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(data, tensor.requires_grad)
    return data.requires_grad_(tensor.is_leaf and tensor.requires_grad)


def to_cpu(data: Any, convert: bool = True) -> Any:
    """Compute the device tensors in `data` as one graph, and if `convert`, give CPU copies for them."""

    def fetch(tensors: list[Tensor]) -> list[Tensor]:
        steps.unlazy(tensors)
        return [moved(tensor, "cpu") for tensor in tensors] if convert else tensors

    return nested.replace(data, devices.is_xla_tensor, fetch)


def to_device(data: Any, device: devices.Device) -> Any:
    def is_on_cpu(value: Any) -> bool:
        return isinstance(value, Tensor) and value.is_cpu

    return nested.replace(data, is_on_cpu, lambda tensors: [moved(tensor, device) for tensor in tensors])


def send_cpu_data_to_device(datas: Any, device: devices.Device, input_sharding: Any = None) -> Any:
    """A bare tensor comes back in a list."""
    if input_sharding is not None:
        unbuilt.ShardingSpec()
    return to_device([datas] if isinstance(datas, Tensor) else datas, device)
