"""PyTorch 2.7 has no fused optimizer for the device."""

import linecache
import re
import sys
import traceback
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from localneuron import differences
from localneuron.errors import is_internal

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
    """Whether Trainer is making this optimizer, and the program nowhere asks it for a fused one."""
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
        group = self.param_groups[-1]
        if (
            group.get("fused")
            and any(each.is_xla for each in group["params"])
            and _is_default_of_transformers()
        ):
            group["fused"] = None

    torch.optim.Optimizer.add_param_group = add_param_group  # type: ignore[method-assign]
    register_optimizer_step_pre_hook(_check)
