"""Activation checkpointing. A barrier keeps the compiler from merging the two forward passes."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch.utils.checkpoint
from torch import Tensor

from localneuron.errors import DeviceValueError
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.tensor import is_lazy, read, wrap, write
from localneuron.frontends.torch.lazy.trees import map_leaves
from localneuron.frontends.torch.training import autocast
from localneuron.graph import ops


def optimization_barrier_(tensors: Iterable[Tensor]) -> None:
    """The values stay as they are, but the compiler forgets where they came from."""
    for tensor in tensors:
        write(tensor, ops.optimization_barrier(read(tensor)))


def _behind_barrier(value: Any) -> Any:
    """A leaf with the same strides, since those decide which operators PyTorch calls and saves for."""
    if not isinstance(value, Tensor) or not is_lazy(value):
        return value
    data = value.detach()
    if value.is_contiguous():
        copy = wrap(ops.optimization_barrier(read(data)))
    else:
        storage = data.as_strided([data.untyped_storage().nbytes() // data.itemsize], [1], 0)
        copy = _behind_barrier(storage).as_strided(data.shape, data.stride(), data.storage_offset()).detach()
    return copy.requires_grad_(value.requires_grad)


@cache
def install() -> None:
    private.wrap_recomputation(autocast.under_present_cuda_autocast, partial(map_leaves, _behind_barrier))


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
    return torch.utils.checkpoint.checkpoint(
        function, *args, use_reentrant=True, preserve_rng_state=preserve_rng_state
    )


def checkpoint_module(module: torch.nn.Module) -> torch.nn.Module:
    """Make each call of `module` a checkpoint."""
    forward = module.forward

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        return torch.utils.checkpoint.checkpoint(forward, *args, use_reentrant=False, **kwargs)

    module.forward = checkpointed
    return module
