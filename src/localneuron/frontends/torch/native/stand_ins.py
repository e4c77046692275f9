"""Stand-ins for what PyTorch takes only from a C++ backend: device choice, allocator and generators.

They are needed as soon as `torch` is imported, before `patches.py` can be. So they are listed here.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import UntypedStorage

from localneuron import interfaces
from localneuron.device import ledger
from localneuron.frontends.torch.native import (
    allocator,
    autocast,
    backend,
    devices,
    generators,
    memory,
    runtime,
    streams,
)

_C: Any = torch._C
_TYPE = _C._autograd.DeviceType.PrivateUse1


class _Guard(_C._acc.DeviceGuard):
    def type_(self) -> Any:
        return _TYPE


class _Hooks(_C._acc.PrivateUse1Hooks):
    def is_available(self) -> bool:
        return True

    def is_built(self) -> bool:
        return True

    def has_primary_context(self, device: int) -> bool:
        return True


_guard, _hooks = _Guard(), _Hooks()


def _exchange_device(index: int) -> int:
    before = devices.current_device()
    if index >= 0:
        devices.set_device(index)
    return before


def _memory_info(index: int) -> tuple[int, int]:
    free = ledger.free_bytes(runtime.current().core(index))
    return free, devices.get_device_properties(index).total_memory


# What `torch.accelerator` calls in `torch._C`. A guard that is written in Python has one device and one
# stream.
_ACCELERATOR: dict[str, Callable[..., Any]] = {
    "getDeviceIndex": devices.current_device,
    "setDeviceIndex": _exchange_device,
    "exchangeDevice": _exchange_device,
    "maybeExchangeDevice": _exchange_device,
    "synchronizeDevice": devices.synchronize,
    "getStream": streams.current_stream,
    "setStream": streams.set_stream,
    "isAllocatorInitialized": lambda: True,
    "emptyCache": allocator.empty_cache,
    "emptyHostCache": lambda: None,
    "getDeviceStats": memory.memory_stats_as_nested_dict,
    "getMemoryInfo": _memory_info,
    "resetPeakStats": memory.reset_peak_memory_stats,
    "resetAccumulatedStats": memory.reset_accumulated_memory_stats,
}


def _is_neuron(device: Any) -> bool:
    return device is not None and torch.device(device).type == backend.NAME


def _choosing(original: type, ours: type, is_ours: Callable[[Any], bool]) -> type:
    """Make a stand-in for a class, which makes `ours` for the device and the original for any other."""

    class Alike(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original) if cls is stand_in else super().__instancecheck__(instance)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, original) if cls is stand_in else super().__subclasscheck__(other)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is not stand_in:
            return original.__new__(cls, *args, **kwargs)
        device = args[0] if args else kwargs.pop("device", None)
        if is_ours(device):
            return ours(*args[1:], device=device, **kwargs)
        return original(*([] if device is None else [device]), *args[1:], **kwargs)

    names = {"__new__": new, "__module__": "torch", "__doc__": original.__doc__}
    stand_in: type = Alike(original.__name__, (original,), names)
    return stand_in


def _new_storage(cls: type, *args: Any, **kwargs: Any) -> UntypedStorage:
    if not _is_neuron(kwargs.get("device")):
        return _C.StorageBase.__new__(cls, *args, **kwargs)
    torch.neuron._lazy_init()  # type: ignore[attr-defined]
    index, (size,) = runtime.process.index(torch.device(kwargs["device"]).index), args or [0]
    if isinstance(size, int):
        return backend.storage_of(backend.Memory(index, size))
    return backend.storage_of(backend.Memory(index, len(size), UntypedStorage(size)))


def _resize_storage(self: UntypedStorage, size: int) -> UntypedStorage:
    if self.device.type != backend.NAME:
        return _C.StorageBase.resize_(self, size)
    if size < 0:
        raise RuntimeError(f"A storage cannot have {size} bytes")
    backend.resize(self, size)
    return self


_STORAGE: dict[str, Any] = {
    "__new__": staticmethod(_new_storage),
    "resize_": _resize_storage,
    "resizable": lambda self: hasattr(self, "memory") or _C.StorageBase.resizable(self),
    "new": lambda self: UntypedStorage(device=self.device),
}


def install() -> None:
    interfaces.require(f"torch._C._accelerator_{name}" for name in _ACCELERATOR)
    interfaces.require(f"torch.UntypedStorage.{name}" for name in _STORAGE)
    _C._acc.register_python_privateuseone_hook(_hooks)
    _C._acc.register_python_privateuseone_device_guard(_guard)
    for name, function in _ACCELERATOR.items():
        setattr(_C, f"_accelerator_{name}", function)
    for name, method in _STORAGE.items():
        setattr(UntypedStorage, name, method)
    vars(torch)["Generator"] = _choosing(_C.Generator, generators.Generator, _is_neuron)
    vars(torch)["Event"] = _choosing(_C.Event, streams.Event, lambda x: x is None or _is_neuron(x))
    vars(torch)["clear_autocast_cache"] = autocast.forget_weights
