"""Lower a function of tensors to a graph, with the lowerings and views that the `xla` device uses."""

from collections.abc import Callable
from typing import Any

import torch

from localneuron.frontends.torch import private
from localneuron.frontends.torch.dispatch import device, fragments
from localneuron.frontends.torch.dispatch.fragments import Fragment
from localneuron.frontends.torch.lazy import live
from localneuron.frontends.torch.lazy.trees import map_leaves
from localneuron.frontends.torch.native import backend

_install_kernels = live.exclusive(device.install_kernels)  # Two threads must not both register them.


def for_recording(x: Any) -> Any:
    """Replace a `device=` or `generator=` argument by the one that lazy tensors take."""
    if isinstance(x, torch.device) and x.type == backend.NAME:
        return private.DEVICE
    return None if isinstance(x, torch.Generator) else x


def lower(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any] | None = None) -> Fragment:
    """Call `function` with a lazy tensor for each tensor, and return the graph that it records.

    Only the tensors' shapes and dtypes count. None of torch-xla's rules apply.
    """
    _install_kernels()
    return fragments.of_function(function, *map_leaves(for_recording, (args, kwargs or {})))
