"""Patches for PyTorch's storage API. A device tensor has no storage to address, share or load into."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from localneuron import differences, settings
from localneuron.errors import is_internal, is_library
from localneuron.frontends.torch import patches
from localneuron.frontends.torch.lazy.tensor import is_lazy
from localneuron.frontends.torch.tracing.weight_watch import note_raw_address
from localneuron.frontends.torch.xla import nested, transfers

_NO_ADDRESS = differences.Refusal(
    "`data_ptr()` of a device tensor's storage, which safetensors calls to find tied weights.",
    "manual",
    fix="Save and load on the CPU, as with xm._maybe_convert_to_cpu(model.state_dict()).",
)
_TENSOR_HAS_NO_ADDRESS = differences.Refusal(
    "`data_ptr()` of a device tensor aborts the process, unless `XLA_DISABLE_FUNCTIONALIZATION=0`, where it "
    "is 0. The wording is ours.",
    "real library",
    fix="Compare the tensors with `is`, or take addresses on the CPU.",
)
_NOT_SHAREABLE = differences.Refusal(
    "`share_memory_` of a device tensor, as when it is sent to another process.",
    "real library",
    fix="Send a CPU copy, and move it to the device in the process that uses it.",
)


def _patch_addresses() -> None:
    address_of, share = torch.UntypedStorage.data_ptr, torch.UntypedStorage.share_memory_

    def data_ptr(self: torch.UntypedStorage) -> int:
        if self.device.type != "xla":
            if not is_internal(sys._getframe(1).f_code.co_filename):
                note_raw_address(self)
            return address_of(self)
        _NO_ADDRESS.refuse(
            "Attempted to access the data pointer on an invalid python storage.",
            cause="a device tensor's storage has no address",
        )
        return 0

    tensor_address_of = torch.Tensor.data_ptr

    @wraps(tensor_address_of)
    def tensor_data_ptr(self: torch.Tensor) -> int:
        address, caller = tensor_address_of(self), sys._getframe(1).f_code.co_filename
        if is_internal(caller):
            return address
        if address:
            note_raw_address(self.untyped_storage())
        # Libraries that are newer than the release ask for it where theirs did not.
        elif is_lazy(self) and settings.DISABLE_FUNCTIONALIZATION.get() and not is_library(caller):
            _TENSOR_HAS_NO_ADDRESS.refuse(
                "Cannot access data pointer of a device tensor", cause="a device tensor has no address"
            )
        return address

    def share_on_cpu(self: torch.UntypedStorage) -> Any:
        if self.device.type != "xla":
            return share(self)
        raise _NOT_SHAREABLE.error("_share_fd_: only available on CPU", cause="the tensor is on the device")

    torch.UntypedStorage.share_memory_ = share_on_cpu  # type: ignore[method-assign]
    torch.UntypedStorage.data_ptr = data_ptr  # type: ignore[method-assign, assignment]
    torch.Tensor.data_ptr = tensor_data_ptr  # type: ignore[method-assign, assignment]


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
    """A `map_location` for the old format, which reports each device tensor and loads it on the CPU."""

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


def _load_on_host(load: Callable[..., Any]) -> Callable[..., Any]:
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
    _patch_addresses()
    patches.wrap_checkpoint_readers(_load_on_host, _LegacyLocations())
