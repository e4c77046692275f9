"""`torch.load` and the device, which has no storages to load into."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from localneuron import differences
from localneuron.frontends.torch import patches
from localneuron.frontends.torch.xla import nested, transfers

_ONTO_THE_DEVICE = differences.Refusal(
    '`torch.load(map_location="xla")`.',
    "real library",
    fix='Load with map_location="cpu", and then move the tensors with .to(device).',
)
_OLD_FORMAT = differences.DeviceFault(
    "Device tensors that were saved in PyTorch's old, unzipped format load as garbage. Here they load on the "
    "CPU.",
    "real library",
    fix="Save with xm.save, or leave out _use_new_zipfile_serialization=False.",
    is_certain=True,
)


class _LegacyLocations(dict[str, str]):
    """PyTorch looks up the device of each tensor that was saved from one."""

    def get(self, device: Any, default: Any = None) -> Any:
        if not str(device).startswith("xla"):
            return default
        _OLD_FORMAT.report(
            "On the device, the tensors of this checkpoint hold garbage",
            cause="the old format fills its storages last, after the tensors have moved to the device",
        )
        return "cpu"


def _device_for_cpu_tensors(map_location: Any) -> str | None:
    target = map_location.get("cpu") if isinstance(map_location, dict) else map_location
    is_ours = isinstance(target, str | torch.device) and str(target).partition(":")[0] == "xla"
    return str(target) if is_ours else None


def _by_way_of_the_host(load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load)
    def wrapped(file: Any, map_location: Any, *args: Any, **kwargs: Any) -> Any:
        device = _device_for_cpu_tensors(map_location)
        data = load(file, "cpu" if device else map_location, *args, **kwargs)
        if not device:
            return data

        def upload(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            if tensors:
                _ONTO_THE_DEVICE.refuse(
                    "don't know how to restore data location of torch.storage.UntypedStorage "
                    f"(tagged with {device})",
                    cause="the device has no storages to load into",
                )
            return [transfers.moved(tensor, device) for tensor in tensors]

        return nested.replace(data, torch.is_tensor, upload)

    return wrapped


@cache
def install() -> None:
    patches.wrap_checkpoint_readers(_by_way_of_the_host, _LegacyLocations())
