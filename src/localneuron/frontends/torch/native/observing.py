"""Tell `localneuron check` of each launch and each step, and study the values on the way."""

import sys
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from localneuron import events, settings
from localneuron.device.eager import Measured, ModelCall, Operated, Paused
from localneuron.device.executions import LossScaled
from localneuron.errors import BACKWARD, Source, user_source
from localneuron.frontends.common import default_options
from localneuron.frontends.torch import private
from localneuron.frontends.torch.distributed.replicas import Replicas
from localneuron.frontends.torch.lazy import sources
from localneuron.frontends.torch.native import backend, host, operators, rounding, runtime, shadows
from localneuron.frontends.torch.native.compile_gain import Gains
from localneuron.frontends.torch.native.nonfinite import NonFinite
from localneuron.frontends.torch.native.runtime import Plan
from localneuron.frontends.torch.private import Op
from localneuron.observe import journal, stack
from localneuron.simulations import current_events

_MOST_MODELS = 8  # Whose first call is compared with float32.
_MOST_SHADOWED = 2**27  # Elements of the weights in one step. Their shadows take host memory.
_FIX_REPLICAS = (
    "Wrap the model in DistributedDataParallel and call the wrapper, or all_reduce each gradient before "
    "optimizer.step()."
)


def _model_call() -> ModelCall | None:
    """Return the outermost running call of a module. A hook would change what Dynamo compiles."""
    frame: FrameType | None = sys._getframe()
    outermost = None
    while frame is not None:
        outermost, frame = frame if frame.f_code is private.MODULE_CALL_CODE else outermost, frame.f_back
    if outermost is None or private.is_in_backward():
        return None
    notes = stack.notes_of(outermost)
    if "call" not in notes:
        model = stack.local_variable(outermost, "self")
        notes["call"] = ModelCall(id(model), type(model).__name__)
    return notes["call"]


def _weights_of(optimizer: Optimizer) -> list[tuple[str, Tensor]]:
    """List the device's weights that have gradients. Of a DTensor that is this rank's part."""
    return [
        (name, private.local_part(weight))
        for group in optimizer.param_groups
        for name, weight in zip(
            group.get("param_names") or [""] * len(group["params"]), group["params"], strict=True
        )
        if weight.grad is not None and backend.is_on_device(weight)
    ]


def _values_of(weight: Tensor) -> Tensor | None:
    """Return a weight's values. A dry run has none, and neither has a weight that FSDP has freed."""
    has_values = backend.is_on_device(weight) and weight.untyped_storage().nbytes() and not settings.DRY.get()
    return backend.host_view(weight) if has_values else None


class _Observer:
    """What one journal has seen."""

    def __init__(self, drift_limit: float | None) -> None:
        self._limit = None if settings.DRY.get() else drift_limit
        self._source: Source | None = None
        self._call: ModelCall | None = None
        self._models: set[Any] = set()
        self._nonfinite, self.gains = NonFinite(), Gains()
        self._shadows: shadows.Shadows | None = None
        self._drift: shadows.Drift | None = None
        self._old: list[tuple[str, Tensor, Tensor]] = []
        self._rates: dict[int, list[float]] = {}  # By optimizer: its rate at each step that was measured.
        self._steps: dict[int, int] = {}
        self._replicas = Replicas(_values_of, _FIX_REPLICAS)

    def launched(self, plan: Plan, source: Source | None) -> None:
        bus, work, call = plan.core.events, plan.work, _model_call()
        if source and private.is_in_backward():
            source = source._replace(module=BACKWARD)
        self._source = source and sources.forward_line(source)
        bus.record(Operated(work, operators.machine_of(plan.core.instance), self._source, call, plan.shape))
        self.gains.launched(plan, call)
        if work.kind == "upload":  # It tells the size of the batch.
            bus.record(events.Transfer(True, 0, 0.0, plan.shape))
        if call is not self._call:
            # Gradients can underflow only in float16, so only then does the backward pass have shadows.
            goes_on = self._old or (call is None and self._shadows and self._shadows.has_float16)
            self._call, self._shadows, self._drift = call, self._shadows if goes_on else None, None
            if (
                call
                and self._limit is not None
                and call.model not in self._models
                and len(self._models) < _MOST_MODELS
            ):
                self._models.add(call.model)
                self._shadows = shadows.Shadows(default_options().auto_cast != "none")
                self._drift = shadows.Drift(self._limit)
                bus.record(Measured(self._drift.entry))
        if self._shadows and work.kind in ("graph", "kernel", "collective"):  # These write behind our back.
            self._shadows.clear()

    def run(self, plan: Plan, op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        run, source, shadowed = plan.run or host.run, self._source, self._shadows
        if self._limit is None:
            return run(op, args, kwargs)
        if plan.work.kind == "download":
            self._nonfinite.reached(filter(backend.is_on_device, args), are_weights=False)
            return run(op, args, kwargs)
        if op is torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default:
            plan.core.events.record(LossScaled())
        exact = shadowed and shadowed.before(op, args, kwargs)
        results = run(op, args, kwargs)
        outputs = rounding.outputs_of(op, args, kwargs, results)
        self._nonfinite.after(op, args, kwargs, outputs, source, bool(plan.work.cost.flops))
        if shadowed and exact:
            shadowed.after(op, outputs, exact)
            if self._drift:
                self._drift.add(outputs[0], shadowed, source)
        return results

    def before_step(self, optimizer: Optimizer) -> None:
        """Shadow steps 1, 2, 4 and so on. Another library's optimizer may make up for rounding by itself."""
        self._replicas.before_step(optimizer)
        if self._shadows and self._shadows.has_float16:
            gradients = [x.grad for _, x in _weights_of(optimizer) if x.grad is not None]
            entry = shadows.underflow(gradients, self._shadows)
            current_events().record(Measured(entry | {"source": user_source()}))
        self._shadows = None
        number = self._steps[id(optimizer)] = self._steps.get(id(optimizer), 0) + 1
        is_plain = (
            type(optimizer).__module__.startswith("torch.optim") and not settings.rounds_stochastically()
        )
        if self._limit is None or number & (number - 1) or not is_plain:
            return
        narrow = [(name, x) for name, x in _weights_of(optimizer) if x.dtype in rounding.NARROW]
        if narrow and sum(x.numel() for _, x in narrow) <= _MOST_SHADOWED:
            self._old = [(name, x, backend.host_view(x).clone()) for name, x in narrow]
            self._shadows, self._drift = shadows.Shadows(False), None

    def after_step(self, optimizer: Optimizer) -> None:
        bus, group = current_events(), optimizer.param_groups[0]
        if self._limit is not None:
            if (
                self._old
                and self._shadows
                and (entry := shadows.lost_updates(self._old, self._shadows))["wanted"]
            ):
                # A scheduler's warm-up leads to the initial rate.
                rate, rates = float(group["lr"]), self._rates.setdefault(id(optimizer), [])
                is_rising = rate > rates[-1] if rates else rate < float(group.get("initial_lr", rate))
                rates.append(rate)
                more = {"group": str(id(optimizer)), "source": user_source(), "is_rising": is_rising}
                bus.record(Measured(entry | more))
            self._nonfinite.reached((x for _, x in _weights_of(optimizer)), are_weights=True)
            if self._nonfinite.step == 1:
                bus.record(Measured({"kind": "moved"}))
            self._nonfinite.step += 1
        self._old, self._shadows = [], None
        bus.record(Paused(is_step=True))


class _Current:
    observer: _Observer | None = None


def run(plan: Plan, op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Make the call that has just been launched."""
    if observer := _Current.observer:
        results = observer.run(plan, op, args, kwargs)
        observer.gains.ran(plan, op, args, kwargs, results)
        return results
    return (plan.run or host.run)(op, args, kwargs)


@cache
def _watch_optimizers() -> None:
    def hook(method: Any) -> Any:
        def call(optimizer: Optimizer, *_: Any) -> None:
            if _Current.observer and runtime.current().is_started:
                with private.plain_dispatch():
                    method(_Current.observer, optimizer)

        return private.outside_dynamo(call)

    register_optimizer_step_pre_hook(hook(_Observer.before_step))
    register_optimizer_step_post_hook(hook(_Observer.after_step))


def _follow_journal(_: object = None) -> None:
    """Watch every launch for as long as a journal is kept."""
    plan = journal.current_plan()
    observer = _Current.observer = _Observer(plan.drift_limit) if plan else None
    runtime.set_standing_watcher(observer.launched if observer else None)
    if observer:
        _watch_optimizers()


def install() -> None:
    current_events().subscribe(_follow_journal, events.JournalMoved)
    _follow_journal()
