"""`push_pull` in all its forms: the sum, or the average, of a tensor over every rank."""

import itertools
from typing import Any

import torch
from torch import Tensor

from localneuron.libraries.byteps.net.wire import Kind
from localneuron.libraries.byteps.torch.compression import Compression, lossy_part
from localneuron.libraries.byteps.torch.pending import PendingTensor, check
from localneuron.libraries.byteps.worker import basics

_handles: dict[int, PendingTensor] = {}
_serials = itertools.count(1)
_MOST_PRIORITY = 2**62


def push_pull(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Any = Compression.none,
) -> Tensor:
    """Return the average or the sum as a new tensor. Its gradient goes through a `push_pull` too."""
    if name is None:
        raise AssertionError("To manually call push_pull, you must specify a name by name=...")
    compressed, context = compression.compress(tensor)
    if torch.is_grad_enabled() and getattr(compressed, "requires_grad", False):
        result = _Differentiable.apply(compressed, average, name, priority, compression)
    else:
        result = _start(compressed, False, average, name, priority, True, compression).wait()
    return compression.decompress(result, context)


def push_pull_async(
    tensor: Tensor, average: bool = True, name: str | None = None, version: int = 0, priority: int = 0
) -> int:
    """Return a handle for `poll` and `synchronize`. Leave the tensor unchanged until then."""
    return _handle(_start(tensor, False, average, name, priority))


def push_pull_async_inplace(
    tensor: Tensor, average: bool = True, name: str | None = None, version: int = 0, priority: int = 0
) -> int:
    return _handle(_start(tensor, True, average, name, priority))


def push_pull_inplace(
    tensor: Tensor, average: bool = True, name: str | None = None, version: int = 0, priority: int = 0
) -> Tensor:
    return _start(tensor, True, average, name, priority, waits=True).wait()


def poll(handle: int) -> bool:
    """Whether `synchronize` would return at once."""
    if handle not in _handles:
        raise ValueError(f"Handle {handle} was not created or has been cleared.")
    return _handles[handle].poll()


def synchronize(handle: int) -> Tensor | None:
    """Wait for the result, and clear the handle. An unknown handle gives None."""
    pending = _handles.pop(handle, None)
    return None if pending is None else pending.wait()


def _handle(pending: PendingTensor) -> int:
    handle = next(_serials)
    _handles[handle] = pending
    return handle


def _start(
    tensor: Tensor,
    in_place: bool,
    average: bool,
    name: str | None,
    priority: int,
    waits: bool = False,
    compression: Any = None,
) -> PendingTensor:
    engine = basics.engine()
    check(tensor, Kind.SUM)
    if not tensor.is_contiguous():
        raise ValueError("Tensor is required to be contiguous.")
    if not isinstance(priority, int) or abs(priority) > _MOST_PRIORITY:
        raise ValueError(f"priority must be an integer within 2**62 of 0, not {priority!r}.")
    if name is None:  # Unnamed tensors of one size and type are matched in the order of the calls.
        name = engine.variant("noname", (tensor.numel(), tensor.dtype))
    return PendingTensor(
        tensor,
        tensor if in_place else torch.empty_like(tensor),
        name,
        Kind.SUM,
        waits,
        divisor=engine.place.size if average else 1,
        priority=priority,
        compressor=lossy_part(compression),
    )


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, average: bool, name: str, priority: int, compression: Any
    ) -> Tensor:
        ctx.arguments = average, f"{name}.backward", priority, compression
        return _start(tensor, False, average, name, priority, True, compression).wait()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _Differentiable.apply(gradients[0].contiguous(), *ctx.arguments), None, None, None, None
