"""Zeros that take no host memory until they are written, for a KV cache or for weights that nobody reads."""

import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SMALLEST_MAPPED_BYTES = 2**20


def untouched_like(tensor: Tensor) -> Tensor:
    if tensor.nbytes < _SMALLEST_MAPPED_BYTES:
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    pages = mmap.mmap(-1, tensor.nbytes, mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape)


class UntouchedZeros(TorchFunctionMode):
    """Within this block `torch.zeros` gives such zeros, since a model makes its whole KV cache with it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        named = {name: value for name, value in (kwargs or {}).items() if value is not None}
        is_plain = func is torch.zeros and named.keys() <= {"size", "dtype", "device"}
        if is_plain and torch.device(named.get("device", torch.get_default_device())).type == "cpu":
            named["device"] = "meta"
            return untouched_like(torch.empty(*args, **named))
        return func(*args, **kwargs or {})
