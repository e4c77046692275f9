"""`Module.to` between the CPU and the device makes new parameters. Notice when training suffers from that."""

import weakref
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from localneuron import differences
from localneuron.errors import Source, user_source
from localneuron.frontends.torch import patches, private
from localneuron.frontends.torch.lazy.tensor import cell, is_lazy

_LEFT_BEHIND = differences.WrongResult(
    "`module.to(device)` makes new parameters, so an optimizer that was made earlier updates none of them.",
    "real library",
    fix="Make the optimizer after moving the model, and save with xm.save rather than moving the model back.",
)
_PARTED = differences.WrongResult(
    "`module.to(device)` parts tied weights, which then train apart.",
    "real library",
    fix="Tie them again after the move, as with model.tie_weights(), and then make the optimizer.",
)
_UNINITIALIZED = differences.Refusal(
    "Moving a module such as `nn.LazyLinear` that has not found its shape yet. The wording is ours.",
    "real library",
    fix="Call it once on the CPU first.",
)


@dataclass(eq=False)
class _Move:
    """Of one parameter, which was replaced once for each module that had it."""

    source: Source | None


_replaced = WeakIdKeyDictionary()  # From each old parameter to its move.
_arrived: "weakref.WeakKeyDictionary[Any, _Move]" = weakref.WeakKeyDictionary()  # From each new one's cell.


def _keeps_parameter(parameter: Tensor, converted: Tensor) -> bool:
    if is_lazy(parameter) == is_lazy(converted):
        if is_lazy(parameter) and (move := _arrived.get(cell(parameter))):
            _arrived[cell(converted)] = move
        return is_lazy(parameter) or private.can_share_variable(parameter, converted)
    if torch.nn.parameter.is_lazy(parameter):
        raise _UNINITIALIZED.error(
            "A lazy module cannot be moved to or from the device before its first call",
            cause="the move replaces its parameters by empty ones, and torch-xla then aborts in the first "
            "call",
        )
    if parameter not in _replaced:
        _replaced[parameter] = _Move(user_source())
    if is_lazy(converted):
        _arrived[cell(converted)] = _replaced[parameter]
    return False


def _check_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not _replaced and not _arrived:
        return
    seen: dict[_Move, Tensor] = {}
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        if parameter.grad is None:
            if parameter.requires_grad and (move := _replaced.pop(parameter, None)):
                _LEFT_BEHIND.report(
                    "This optimizer holds parameters that the model no longer has",
                    cause=f"the move at {move.source} replaced them, so the model's own are never updated",
                )
            continue
        move = _arrived.pop(cell(parameter), None) if is_lazy(parameter) else None
        if move and seen.setdefault(move, parameter) is not parameter:
            _PARTED.report(
                "Weights that were tied are trained apart",
                cause=f"this move gave each module its own copy of a {list(parameter.shape)} weight",
                source=move.source,
            )


@cache
def install() -> None:
    patches.watch_module_moves(_keeps_parameter)
    register_optimizer_step_pre_hook(_check_optimizer)
