"""`pin_memory=True` in PyTorch's factories, which would ask a C++ backend for its host allocator."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

_FACTORIES = """
    arange empty empty_like empty_strided full full_like ones ones_like rand randint randn randperm tensor
    zeros
    zeros_like
""".split()


def _pinning(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(make)
    def factory(*args: Any, **kwargs: Any) -> Tensor:
        if has_torch_function(
            given := args or (None,)
        ):  # Modes and subclasses compare with what `torch` holds.
            return handle_torch_function(factory, given, *args, **kwargs)
        if kwargs.get("pin_memory") and (made := make(*args, **kwargs | {"pin_memory": False})).is_cpu:
            return mark(made)
        return make(*args, **kwargs)

    factory.__qualname__ = make.__name__  # So that it pickles as `torch.NAME`.
    return factory


def mark(tensor: Tensor) -> Tensor:
    """Pinned memory is ordinary memory that is marked as such."""
    vars(tensor.untyped_storage())["is_marked_pinned"] = True
    return tensor


# For CPU tensors. PyTorch's own kernels would ask the backend's C++ for pinned memory.
KERNELS: dict[str, Callable[..., Any]] = {
    "_pin_memory": lambda self, device=None: mark(self.clone()),
    "is_pinned": lambda self, device=None: hasattr(self.untyped_storage(), "is_marked_pinned"),
}


def install() -> None:
    for name in _FACTORIES:
        vars(torch)[name] = factory = _pinning(getattr(torch, name))
        torch.jit._builtins._register_builtin(factory, f"aten::{name}")
