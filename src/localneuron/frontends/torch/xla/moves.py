"""Make `Module.to(device)` replace parameters, and report the stale optimizers and untied weights."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from localneuron import differences
from localneuron.errors import Source, user_source
from localneuron.frontends.torch import patches, private
from localneuron.frontends.torch.lazy.cells import Leaf
from localneuron.frontends.torch.lazy.tensor import cell, is_lazy

_STALE_OPTIMIZER = differences.WrongResult(
    "`module.to(device)` makes new parameters, so an optimizer that was made earlier updates none of them.",
    "real library",
    fix="Make the optimizer after moving the model, and save with xm.save rather than moving the model back.",
)
_UNTIED = differences.WrongResult(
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
    """The move of one parameter, which is replaced once for each module that holds it."""

    source: Source | None
    gradient: Callable[[], Tensor | None]  # That which the old parameter was left with, and its version then.
    gradient_version: int
    copies: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)  # The new parameters' cells.
    updates: int = 0  # Steps that computed new values for several copies.

    def has_no_new_gradient(self, parameter: Tensor) -> bool:
        now = parameter.grad
        return now is None or (now is self.gradient() and private.version(now) == self.gradient_version)


_replaced = WeakIdKeyDictionary()  # From each old parameter to its move.
_arrived: "weakref.WeakKeyDictionary[Any, _Move]" = weakref.WeakKeyDictionary()  # From each new one's cell.
_of_tied: "weakref.WeakSet[_Move]" = weakref.WeakSet()


def _keeps_parameter(parameter: Tensor, converted: Tensor) -> bool:
    if is_lazy(parameter) == is_lazy(converted):
        if is_lazy(parameter) and (move := _arrived.get(cell(parameter))):
            _arrive(move, converted)
        return is_lazy(parameter) or private.can_share_variable(parameter, converted)
    if torch.nn.parameter.is_lazy(parameter):
        raise _UNINITIALIZED.error(
            "A lazy module cannot be moved to or from the device before its first call",
            cause="the move replaces its parameters by empty ones, and torch-xla then aborts in the first "
            "call",
        )
    if parameter not in _replaced:
        old = torch.empty(0) if parameter.grad is None else parameter.grad
        _replaced[parameter] = _Move(user_source(), weakref.ref(old), private.version(old))
    if is_lazy(converted):
        _arrive(_replaced[parameter], converted)
    return False


def _arrive(move: _Move, parameter: Tensor) -> None:
    _arrived[cell(parameter)] = move
    move.copies.add(cell(parameter))
    if len(move.copies) > 1:
        _of_tied.add(move)


def _report_parted(move: _Move, shape: Sequence[int]) -> None:
    _of_tied.discard(move)
    _UNTIED.report(
        "Weights that were tied are trained apart",
        cause=f"this move gave each module its own copy of a {list(shape)} weight",
        source=move.source,
    )


def check_step() -> None:
    """Find untied weights that are updated without a `torch.optim` optimizer."""
    for move in list(_of_tied):
        pending = [copy.value for copy in move.copies if not isinstance(copy.value, Leaf)]
        move.updates += len(pending) > 1
        if move.updates > 2:  # Fewer could be a cast and the loading of a checkpoint.
            _report_parted(move, pending[0].shape)


def _check_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not _replaced and not _arrived:
        return
    seen: dict[_Move, Tensor] = {}
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        left = _replaced.get(parameter) if parameter.requires_grad else None
        # A program may keep the old parameters as master weights, and then gives them new gradients.
        if left and left.has_no_new_gradient(parameter):
            del _replaced[parameter]
            _STALE_OPTIMIZER.report(
                "This optimizer holds parameters that the model no longer has",
                cause=f"the move at {left.source} replaced them, so the model's own are never updated",
            )
        elif parameter.grad is not None and is_lazy(parameter):
            move = _arrived.pop(cell(parameter), None)
            if move and seen.setdefault(move, parameter) is not parameter:
                _report_parted(move, parameter.shape)


@cache
def install() -> None:
    patches.watch_module_moves(_keeps_parameter)
    register_optimizer_step_pre_hook(_check_optimizer)
