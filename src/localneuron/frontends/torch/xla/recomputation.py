"""Activation checkpointing. A barrier keeps the compiler from merging the two forward passes."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch.utils.checkpoint
from torch import Tensor

from localneuron import differences
from localneuron.errors import DeviceError, DeviceValueError
from localneuron.frontends.torch import patches
from localneuron.frontends.torch.lazy import live, seeds
from localneuron.frontends.torch.lazy.tensor import is_lazy, read, wrap, write
from localneuron.frontends.torch.lazy.trees import map_leaves
from localneuron.frontends.torch.xla import autocast, steps
from localneuron.graph import ops


class _NoDeviceModuleError(DeviceError, AttributeError):
    pass


_STOCK_CHECKPOINT = differences.Refusal(
    "`torch.utils.checkpoint` on device tensors, which Hugging Face's `gradient_checkpointing` uses too.",
    "manual",
    fix="Use torch_xla.utils.checkpoint.checkpoint. With transformers, set "
    "transformers.modeling_utils.checkpoint "
    'to it first, and pass gradient_checkpointing_kwargs={"use_reentrant": True}.',
    raises=_NoDeviceModuleError,
)
_is_own: ContextVar[bool] = ContextVar("is_own_checkpoint", default=False)


@live.exclusive
def optimization_barrier_(tensors: Iterable[Tensor]) -> None:
    """Keep the tensors' values, but stop the compiler from optimizing across this point."""
    for tensor in (tensors := list(tensors)):
        write(tensor, ops.optimization_barrier(read(tensor)))
    if steps.is_eager_mode():
        steps.unlazy(tensors)


def _behind_barrier(value: Any) -> Any:
    if not isinstance(value, Tensor) or not is_lazy(value):
        return value
    return wrap(ops.optimization_barrier(read(value))).requires_grad_(value.requires_grad)


def _with_current_state(function: Callable[..., Any]) -> Callable[..., Any]:
    """Bind `function` to the current autocast and RNG state, for its recomputation."""
    state, function = seeds.get_rng_state(), autocast.with_current_autocast(function)

    def again(*args: Any, **kwargs: Any) -> Any:
        later = seeds.get_rng_state()
        seeds.set_rng_state(state)
        try:
            return function(*args, **kwargs)
        finally:
            seeds.set_rng_state(later)

    return again


def _device_type(inferred: str) -> str:
    """Tell PyTorch that a checkpoint is on the CPU, because it cannot save this device's RNG state."""
    if inferred != "xla" or hasattr(torch, "xla"):
        return inferred
    if not _is_own.get():
        _STOCK_CHECKPOINT.refuse(
            "module 'torch' has no attribute 'xla'",
            cause="torch.utils.checkpoint looks for a module of the device, which torch-xla does not "
            "register",
        )
    return "cpu"


@cache
def install() -> None:
    patches.wrap_recomputation(_with_current_state, partial(map_leaves, _behind_barrier), _device_type)


def recompute(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `torch.utils.checkpoint.checkpoint` without its refusal, for libraries that have their own."""

    def outside(*given: Any, **named: Any) -> Any:
        _is_own.set(False)
        return function(*given, **named)

    token = _is_own.set(True)
    try:
        return torch.utils.checkpoint.checkpoint(outside, *args, **kwargs)
    finally:
        _is_own.reset(token)


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool = True,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """Keep only `args` for the backward pass, which calls `function` again with the same random numbers."""
    if kwargs:
        raise ValueError("Unexpected keyword arguments: " + ",".join(kwargs))
    if not use_reentrant:
        raise DeviceValueError(
            "XLA currently does not support use_reentrant==False",
            cause="torch-xla's checkpoint has only the reentrant form",
            fix="Pass use_reentrant=True.",
        )
    return recompute(function, *args, use_reentrant=True, preserve_rng_state=preserve_rng_state)


def checkpoint_module(module: torch.nn.Module) -> torch.nn.Module:
    """Make each call of `module` a checkpoint."""
    forward = module.forward

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        # torch-xla runs all of `forward` again, with its side effects.
        return recompute(forward, *args, use_reentrant=False, early_stop=False, **kwargs)

    module.forward = checkpointed
    return module
