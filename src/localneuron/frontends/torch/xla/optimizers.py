"""Refuse what the device lacks in an optimizer step: `fused=True`, and `foreach=True` when clipping."""

import linecache
import re
import sys
import traceback
from collections.abc import Iterable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from localneuron import differences
from localneuron.errors import is_internal
from localneuron.frontends.torch.lazy import warm_up
from localneuron.frontends.torch.lazy.tensor import is_lazy

_FUSED = differences.Refusal(
    "An optimizer with `fused=True`.",
    "real library",
    fix='Leave out fused=True, or give Trainer optim="adamw_torch". The compiler fuses the update anyway.',
)
differences.Harmless(
    "transformers chooses its fused optimizer by default only because our PyTorch is newer. It runs unfused.",
    "public client",
)

_NAMES_FUSED = re.compile(r"""^[^#]*(["'=]|^|\.)adamw_torch_fused\b""", re.IGNORECASE)


def _is_default_of_transformers() -> bool:
    """Whether Trainer is creating this optimizer, and the program never asks it for a fused one."""
    frames = [frame for frame, _ in traceback.walk_stack(None) if not is_internal(frame.f_code.co_filename)]
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    if packages[:1] != ["transformers"]:
        return False
    files = {f.f_code.co_filename for f, name in zip(frames, packages, strict=True) if name != "transformers"}
    lines = [*sys.argv, *(line for file in files for line in linecache.getlines(file))]
    return not any(map(_NAMES_FUSED.search, lines))


def _check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        held = next((each for each in group["params"] if each.is_xla), None) if group.get("fused") else None
        if held is not None:
            _FUSED.refuse(
                "`fused=True` requires all the params to be floating point Tensors of supported devices: "
                f"['mps', 'cuda', 'xpu', 'hpu', 'cpu', 'privateuseone'] but {held.dtype} and xla",
                cause="PyTorch has no fused optimizer for this device",
            )
            group["fused"] = None


@cache
def install() -> None:
    add = torch.optim.Optimizer.add_param_group

    def add_param_group(self: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        add(self, param_group)
        warm_up.note_optimizer(self)
        group = self.param_groups[-1]
        if (
            group.get("fused")
            and any(each.is_xla for each in group["params"])
            and _is_default_of_transformers()
        ):
            group["fused"] = None

    torch.optim.Optimizer.add_param_group = add_param_group  # type: ignore[method-assign]
    register_optimizer_step_pre_hook(_check)
    warm_up.install()


_FOREACH = differences.Refusal(
    "`nn.utils.clip_grad_norm_` refuses `foreach=True`.", "real library", fix="Leave foreach out."
)


@cache
def install_clipping() -> None:
    clip = torch.nn.utils.clip_grad_norm_

    @wraps(clip)
    def clip_grad_norm_(
        parameters: Tensor | Iterable[Tensor],
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: Any = None,
    ) -> Tensor:
        if foreach:
            cause = "importing torch_xla replaces this function, for tensors on any device"
            _FOREACH.refuse("foreach=True is not supported with XLA", cause=cause)
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if parameters and all(is_lazy(x) and x.grad is None for x in parameters):
            return torch.tensor(0.0).to(parameters[0].device)
        return clip(parameters, max_norm, norm_type, error_if_nonfinite, None if foreach else foreach)

    torch.nn.utils.clip_grad_norm_ = clip_grad_norm_
