"""The calls into `csrc/`. All its functions take and return 64-bit integers."""

import ctypes
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch.native import build

NAME = "neuron"
DISPATCH_KEY = "PrivateUse1"
PYTHON_KEY = "TESTING_ONLY_GenericWrapper"  # `csrc/operators.h` says why.

# The operators through which C++ and Python call each other.
operators = torch.library.Library("localneuron_device", "DEF")
operators.define("host_view(Tensor tensor) -> Tensor")
operators.define("adopt(Tensor tensor, int device) -> Tensor")

_CPU_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)
_HOST_VIEW, _ADOPT = (
    torch.ops.localneuron_device.host_view.default,
    torch.ops.localneuron_device.adopt.default,
)


class Kernel(IntEnum):
    COMPUTE = 0
    CHANGE_METADATA = 1
    CAST_TO_LOWER = 2
    CAST_TO_FLOAT32 = 3
    GIVE_FLOAT32 = 4
    CAST_TO_WIDEST = 5


@cache
def _library() -> ctypes.PyDLL:
    return ctypes.PyDLL(str(build.library()))


@cache
def _function(name: str, count: int) -> Callable[..., int]:
    function = _library()[name]
    function.argtypes, function.restype = [ctypes.c_void_p] * count, ctypes.c_int64
    return function


def call(name: str, *arguments: Any) -> int:
    """Call an exported function, with integers, byte strings or ctypes arrays."""
    return _function(name, len(arguments))(*arguments)


def rows(name: str, width: int, *arguments: int) -> list[list[int]]:
    """Call an exported function that lists rows of `width` integers."""
    room = 0
    while (count := call(name, found := (ctypes.c_int64 * (room * width))(), room, *arguments)) > room:
        room = count
    return [found[row * width : (row + 1) * width] for row in range(count)]


def register(name: str, kernel: Kernel) -> None:
    """Give an ATen operator, named as in `add.Tensor`, one of the C++ kernels."""
    call("register_kernel", name.encode(), kernel.value)


def is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and value.device.type == NAME


def host_view(tensor: Tensor) -> Tensor:
    """Return a CPU tensor on a device tensor's own memory. It is no transfer, and has no gradient."""
    return _HOST_VIEW.redispatch(_CPU_KEYS, tensor)


def adopt(tensor: Tensor, device: int = -1) -> Tensor:
    """Make a CPU tensor's storage device memory, without a copy. Nothing else may go on using it."""
    return _ADOPT.redispatch(_CPU_KEYS, tensor, device)
