"""Have the core record by torch-xla's rules."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from localneuron import differences, settings
from localneuron.frontends.torch import patches
from localneuron.frontends.torch.dispatch.rules import Rules, Stack
from localneuron.frontends.torch.lazy import live, recording, step
from localneuron.frontends.torch.private import Op, aten
from localneuron.frontends.torch.xla.rules import coercions, cpu_operands, fallback, refusals, views

_ELU_BACKWARD = aten.elu_backward.default

_OTHER_INDEX = differences.Refusal(
    'A tensor on `xla:1` or above in a worker of a job, as with `f"xla:{local_rank}"`.',
    "real library",
    fix="Use torch_xla.device() on every rank.",
)
_OTHER_CORE = differences.PossibleRefusal(
    "A lone process has one device, and a tensor on `xla:1` or above goes to `xla:0`.",
    fix="Use torch_xla.device(), and start one worker for each core.",
)


class _TorchXla(Rules):
    check_cpu_operands = staticmethod(cpu_operands.check)
    check_masks = staticmethod(refusals.check_masks)
    check_view = staticmethod(views.check)
    check_view_in_inference_mode = staticmethod(views.refuse_in_inference_mode)
    check_output = staticmethod(views.check_output)
    coerced = staticmethod(coercions.coerced)
    falls_back = staticmethod(fallback.applies)
    on_cpu = staticmethod(fallback.on_cpu)
    break_graph = staticmethod(fallback.break_graph)

    def check_placement(self, device: Any = None) -> None:
        if device is None or not device.index:
            return
        text = f"vector::_M_range_check: __n (which is {device.index}) >= this->size() (which is 1)"
        if settings.WORLD_SIZE.get() > 1:
            _OTHER_INDEX.refuse(text, cause=f"each worker has one device, xla:0, and this one names {device}")
        else:
            cause = "it does only if the process holds several cores. Here the tensor goes to xla:0"
            _OTHER_CORE.warn(f"The device {device} may not exist", cause=cause)

    def find_violation(self, op: Op, args: tuple, kwargs: dict[str, Any]) -> Callable[[], None] | None:
        if isinstance(device := kwargs.get("device"), torch.device) and device.index:
            return partial(self.check_placement, device)
        return refusals.find_violation(op, args, kwargs)

    def watches(self, op: Op) -> bool:
        return op in refusals.OVERFLOW_CHECKED or op is _ELU_BACKWARD or fallback.may_apply(op)

    def check_call(self, op: Op, args: tuple, kwargs: dict[str, Any]) -> None:
        if op in refusals.OVERFLOW_CHECKED:
            refusals.check_numbers(args, kwargs)
        if op is _ELU_BACKWARD and not recording.is_lowering():
            refusals.check_elu_gradient(is_result=args[4])
        if not live.state.is_tracking and recording.current() and not recording.is_lowering():
            fallback.warn_in_trace(op, args, kwargs)


@cache
def install() -> None:
    Stack.rules = _TorchXla()
    patches.wrap(views.watching_contiguous, "torch.Tensor.contiguous")
    coercions.allow_device_lengths()
    step.mode.is_eager = settings.EAGER_DEBUG_MODE.get()
