"""The calls of `torch.neuron` that count, choose and describe devices."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode

from localneuron import settings
from localneuron.device.eager import Paused
from localneuron.errors import LocalNeuronError
from localneuron.frontends.torch.native import backend, runtime

Device = torch.device | str | int | None


@dataclass(frozen=True)
class DeviceProperties:
    name: str  # The instance type.
    total_memory: int  # Of the whole HBM stack, even where two cores share it.


def device_count() -> int:
    return runtime.current().device_count()


def is_available() -> bool:
    try:
        return device_count() > 0
    except LocalNeuronError:
        return False


def init() -> None:
    runtime.current().start()


def is_initialized() -> bool:
    return runtime.current().is_started


def current_device() -> int:
    return runtime.process.index()


def index_of(device: Device) -> int:
    """Return the index of a device. None, and a device without an index, mean the current one."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != backend.NAME:
            raise ValueError(f"Expected a neuron device, but got: {device}")
        device = device.index
    if device is None:
        return current_device()
    if not isinstance(device, int):
        raise TypeError(f"Expected an int or a torch.device, but got: {type(device).__name__}")
    runtime.check_index(device, device_count())
    return device


class _OnCurrentDevice(TorchFunctionMode):
    """Give `.to("neuron")` the current index. PyTorch asks the device guard, which here says 0."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        def indexed(x: Any) -> Any:
            is_bare = isinstance(x, str | torch.device) and str(x) == backend.NAME
            return torch.device(backend.NAME, current_device()) if is_bare else x

        if (name := getattr(function, "__name__", "")) in _ASK_THE_GUARD:
            # The default device's mode lies below this one, and so would name its device too late.
            default = torch.utils._device.CURRENT_DEVICE
            if default and name in _FACTORIES and (kwargs or {}).get("device") is None:
                kwargs = (kwargs or {}) | {"device": default}
            args, kwargs = tuple(map(indexed, args)), {key: indexed(x) for key, x in (kwargs or {}).items()}
        return function(*args, **kwargs or {})


_FACTORIES = "tensor", "as_tensor", "asarray"
_ASK_THE_GUARD = {"to", "new_tensor", *_FACTORIES}


def _is_worker() -> bool:
    """A worker needs no mode, since any index means its one core. Its group may not exist yet."""
    return bool(runtime.process.worker) or settings.local_worker().size > 1


def _set_mode(mode: _OnCurrentDevice | None) -> None:
    """Put the mode under the program's own, which are still to be left. The default device's stays lowest."""
    stack = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
    stack = [each for each in stack if not isinstance(each, _OnCurrentDevice)]
    if mode:
        stack.insert(sum(type(each).__name__ == "DeviceContext" for each in stack[:1]), mode)
    for each in stack:
        torch.overrides._push_mode(each)


def set_device(device: Device) -> None:
    runtime.process.thread.device = index_of(device)
    _set_mode(_OnCurrentDevice() if current_device() and not _is_worker() else None)


class device:
    """Make a device the current one for a block. None and a negative index change nothing."""

    def __init__(self, device: Device) -> None:
        self.idx = None if device is None or (isinstance(device, int) and device < 0) else index_of(device)

    def __enter__(self) -> None:
        self.prev_idx = current_device()
        if self.idx is not None:
            set_device(self.idx)

    def __exit__(self, *_: Any) -> None:
        if self.idx is not None:
            set_device(self.prev_idx)


def get_device_name(device: torch.device | int | None = 0) -> str:
    if isinstance(device, str):
        raise ValueError(f"Expected an int or a torch.device, but got: {device!r}")
    return f"{backend.NAME}:{index_of(device)}"


def get_device_properties(device: Device = None) -> DeviceProperties:
    index_of(device)
    instance = runtime.current().simulation.instance
    return DeviceProperties(instance.type.name, instance.chip.bank_bytes)


def synchronize(device: Device = None) -> None:
    index_of(device)
    state = runtime.current()
    state.settle()
    if state.is_started:
        state.simulation.events.record(Paused(is_step=False))


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float32, torch.float16, torch.bfloat16]
