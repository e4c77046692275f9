"""Activation checkpointing for chosen modules. Their names and state dicts do not change."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from localneuron.frontends.torch.xla.recomputation import recompute
from localneuron.libraries.nxd.random import get_xla_rng_tracker


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Recompute `function` in the backward pass, with the same per-rank random numbers."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    tracker = get_xla_rng_tracker()
    first: list[dict[str, Any]] = []

    def repeatable(*given: Any, **named: Any) -> Any:
        present = tracker.get_states()
        if not first:
            first.append(present)
            return function(*given, **named)
        tracker.set_states(first[0])
        try:
            return function(*given, **named)
        finally:
            tracker.set_states(present)

    return recompute(repeatable, *args, use_reentrant=False, **kwargs)


def checkpoint_wrapper(module: nn.Module) -> nn.Module:
    module.forward = partial(checkpoint, module.forward)
    return module


def apply_activation_checkpointing(
    model: nn.Module,
    checkpoint_wrapper_fn: Callable[[nn.Module], nn.Module] = checkpoint_wrapper,
    check_fn: Callable[[nn.Module], bool] = lambda _: True,
) -> None:
    """Wrap the outermost modules that `check_fn` picks."""
    for name, child in list(model.named_children()):
        if check_fn(child) and type(child).forward is not nn.Module.forward:
            model.add_module(name, checkpoint_wrapper_fn(child))
        else:
            apply_activation_checkpointing(child, checkpoint_wrapper_fn, check_fn)
