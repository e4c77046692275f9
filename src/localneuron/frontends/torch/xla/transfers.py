"""Move nested values between the host and the device."""

from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch.xla import devices, nested, steps, unsupported

differences.Matched(
    "The loaders, `xm.send_cpu_data_to_device` and `xm.mesh_reduce` turn tuples into lists and every "
    "dictionary into a plain one. The first two leave an `nn.Parameter` on the CPU.",
    "real library",
)


def moved(tensor: Tensor, device: devices.Device) -> Tensor:
    """Return a copy on `device`, detached from autograd. A parameter stays a parameter."""
    data = tensor.detach().to(device)
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(data, tensor.requires_grad)
    return data.requires_grad_(tensor.is_leaf and tensor.requires_grad)


def to_cpu(data: Any, convert: bool = True, simplifies: bool = False) -> Any:
    """Compute the device tensors in `data` as one graph, and with `convert`, replace them by CPU copies."""

    def fetch(tensors: list[Tensor]) -> list[Tensor]:
        steps.unlazy(tensors)
        return [moved(tensor, "cpu") for tensor in tensors] if convert else tensors

    return nested.replace(data, devices.is_xla_tensor, fetch, simplifies)


def maybe_convert_to_cpu(data: Any, convert: bool = True) -> Any:
    return to_cpu(data, convert, simplifies=True)


def to_device(data: Any, device: devices.Device) -> Any:
    def is_on_cpu(value: Any) -> bool:
        return isinstance(value, Tensor) and value.is_cpu

    return nested.replace(data, is_on_cpu, lambda tensors: [moved(tensor, device) for tensor in tensors])


def send_cpu_data_to_device(datas: Any, device: devices.Device, input_sharding: Any = None) -> Any:
    """Move the CPU tensors in `datas` to the device. A bare tensor is returned in a list."""
    if input_sharding is not None:
        unsupported.refuse_spmd("input_sharding")
    return nested.replace(
        [datas] if type(datas) is Tensor else datas,
        lambda value: type(value) is Tensor and value.is_cpu,
        lambda tensors: [moved(tensor, device) for tensor in tensors],
        simplifies=True,
    )


def check_view_sharing(obj: Any) -> None:
    """Raise if two CPU tensors inside `obj` share their storage."""
    owners: dict[int, Tensor] = {}
    for tensor in nested.search(obj, lambda value: type(value) is Tensor and value.is_cpu)[0]:
        if (first := owners.setdefault(tensor.untyped_storage().data_ptr(), tensor)) is not tensor:
            described = (f"{id(each)} ({each.dtype}{list(each.shape)})" for each in (tensor, first))
            raise RuntimeError("Tensor ID {} is sharing a view with tensor ID {}".format(*described))
