"""The one device that a training process has, and what it says of itself."""

from collections.abc import Sequence
from typing import Any

import torch

from localneuron import settings
from localneuron.errors import NotBuiltError, warn
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy import live
from localneuron.frontends.torch.lazy.tensor import is_lazy
from localneuron.frontends.torch.training import world
from localneuron.runtime import cores, instance, ledger
from localneuron.runtime.buffers import own_core

DEVICE_TYPE = "NEURON"

Device = torch.device | str | int | None


def check(device: Device) -> None:
    """`device` must be ours, or left open."""
    if device is None or device == "":
        return
    named = torch.device("xla", device) if isinstance(device, int) else torch.device(device)
    if named.type != "xla" and device_count():
        raise ValueError(f"Not an XLA device: {named}")
    if named.index:
        raise IndexError(f"Device index {named.index} out of range: each process has one device, xla:0")


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    """Outside a trace this starts the runtime, which takes a core."""
    check(n)
    if live.state.is_watching and not device_count():
        # The manual's way to run Trainer on the CPU, which asks for the XLA device even so.
        warn(
            "There is no XLA device, so xla_device() gives the CPU",
            cause=f"{settings.NUM_DEVICES.name} is 0",
            fix="Unset it to run on the device.",
        )
        return torch.device("cpu")
    if live.state.is_watching:
        own_core()
    return private.DEVICE


def device(index: int | None = None) -> torch.device:
    return xla_device(index)


def device_count() -> int:
    return 0 if settings.NUM_DEVICES.get() == 0 else 1


def devices() -> list[torch.device]:
    return [private.DEVICE] * device_count()


def get_xla_supported_devices(devkind: str | None = None, max_devices: int | None = None) -> list[str]:
    return [str(each) for each in devices() if devkind in (None, DEVICE_TYPE)][: max_devices or None]


def xla_real_devices(devices: Sequence[Device] | None = None) -> list[str]:
    given = get_xla_supported_devices() if devices is None else devices
    return [f"{xla_device_hw(each)}:{world.global_ordinal()}" for each in given]


def real_devices() -> list[str]:
    return xla_real_devices()


def device_type() -> str:
    return DEVICE_TYPE


def set_device_type(pjrt_device: str) -> None:
    if pjrt_device != DEVICE_TYPE:
        raise NotBuiltError(
            f"The device type {pjrt_device} is not built",
            cause=f"the xla device is always a {DEVICE_TYPE} core",
            fix=f"To stay on the CPU, set {settings.NUM_DEVICES.name}=0.",
        )


def initialize_cache(path: str, readonly: bool = False) -> None:
    """Neuron keeps its graphs in the compile cache instead."""


def xla_device_hw(device: Device) -> str:
    check(device)
    return DEVICE_TYPE


def xla_device_kind(device: Device = None) -> str:
    """`NC_v2`, `NC_v3`, or `NC_v3d` for a logical core made of two."""
    check(device)
    suffix = "d" if instance.logical_nc_size() == 2 else ""
    return f"NC_v{instance.instance_type().chip.core_version}{suffix}"


def set_replication(device: Device, devices: Sequence[Device] | None) -> None:
    """Collectives always span the world, so this only checks its arguments."""
    for each in (device, *(devices or ())):
        check(each)


def is_xla_tensor(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and is_lazy(tensor)


def is_initialized() -> bool:
    return bool(cores.acquired())


def is_bf16_supported() -> bool:
    return True


def is_spmd() -> bool:
    return False


def get_memory_info(device: Device = None) -> dict[str, int]:
    """Predicted bytes of this core's memory. The limit leaves out what its neighbours on the bank hold."""
    check(device)
    core = own_core()
    used = sum(ledger.usage(core).values())
    return {
        "bytes_used": used,
        "bytes_limit": used + ledger.free_bytes(core),
        "peak_bytes_used": ledger.peak_bytes(core),
    }
