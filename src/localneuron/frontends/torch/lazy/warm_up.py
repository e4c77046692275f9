"""Tell the first steps of a training run, which are interpreted, from all else, for which code is built.

The two round their sums differently, so the choice follows the optimizer's count of steps, and nothing else
that a run has done. Ranks, repeated runs, and runs resumed from a checkpoint with that count then agree.
A graph with no backward pass or update behind it is interpreted in every execution, or in none.
"""

import math
import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from localneuron import settings, system
from localneuron.frontends.torch.aten_library import ATEN
from localneuron.frontends.torch.lazy.data import DeviceData
from localneuron.frontends.torch.lazy.tensor import cell, is_lazy
from localneuron.graph.ir import Graph
from localneuron.host.interpreter import Library, is_unrolled_scan
from localneuron.observe.numerics.study import Study

_MOST_ACCUMULATIONS = 8  # So many backward passes without an update make a graph hot.


@dataclass
class _Run:
    optimizer: weakref.ref[Optimizer] | None = None  # The last that was made or took a step.
    update: float | None = None  # The number of the update that awaits `mark_step`, from zero.
    has_backward: bool = False  # A backward pass awaits it.
    accumulations: int = 0


run = _Run()
_counts = WeakIdKeyDictionary()


def install() -> None:
    Study.library = ATEN
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def note_optimizer(optimizer: Optimizer) -> bool:
    """Make this the run's optimizer, if its weights are on the device."""
    if is_ours := any(x.is_xla for group in optimizer.param_groups for x in group["params"][:1]):
        run.optimizer, run.accumulations = weakref.ref(optimizer), 0
    return is_ours


def _steps_taken(optimizer: Optimizer) -> float:
    state = next(iter(optimizer.state.values()), None)
    count: Any = state.get("step") if isinstance(state, dict) else None
    if isinstance(count, int | float) or (isinstance(count, Tensor) and count.is_cpu and not count.dim()):
        return float(count)
    # A count on the device is read only when it has just been loaded, which takes no execution.
    if optimizer not in _counts and is_lazy(count) and isinstance(data := cell(count).value, DeviceData):
        return float(data.data.max())
    # A state that was loaded without a count is taken for that of a long run.
    return _counts.get(optimizer, math.inf if state else 0)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if note_optimizer(optimizer):
        run.update = _steps_taken(optimizer)
        _counts[optimizer] = run.update + 1
        if 0 < run.update == settings.INTERPRETED_STEPS.get():
            system.release_freed_memory()  # Built code would not reuse the interpreter's.


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if run.update is None and optimizer in _counts:  # The step has a `mark_step` of its own.
        run.update = _counts[optimizer] - 1


def end_step() -> None:
    run.accumulations += run.has_backward and run.update is None
    run.update, run.has_backward = None, False


def library_for(graph: Graph) -> Library | None:
    """Return the library that is to interpret this execution of `graph`, or None for built code."""
    number = run.update
    if (
        number is None and not run.has_backward
    ):  # Outside training, no count of steps could end the interpreting.
        return ATEN if is_unrolled_scan(graph) and settings.INTERPRETED_STEPS.get() else None
    if number is None and run.accumulations < _MOST_ACCUMULATIONS:
        optimizer = run.optimizer() if run.optimizer else None
        number = None if optimizer is None else _steps_taken(optimizer)
    return ATEN if number is not None and number < settings.INTERPRETED_STEPS.get() else None
