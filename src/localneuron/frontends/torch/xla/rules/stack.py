"""Have the core record by torch-xla's rules."""

from functools import cache
from typing import Any

from localneuron import settings
from localneuron.frontends.torch import patches
from localneuron.frontends.torch.dispatch.rules import Rules, Stack
from localneuron.frontends.torch.lazy import live, recording, step
from localneuron.frontends.torch.private import Op, aten
from localneuron.frontends.torch.xla.rules import coercions, cpu_operands, fallback, refusals, views

_ELU_BACKWARD = aten.elu_backward.default


class _TorchXla(Rules):
    find_violation = staticmethod(refusals.find_violation)
    check_cpu_operands = staticmethod(cpu_operands.check)
    check_masks = staticmethod(refusals.check_masks)
    check_view = staticmethod(views.check)
    check_view_in_inference_mode = staticmethod(views.refuse_in_inference_mode)
    check_output = staticmethod(views.check_output)
    coerced = staticmethod(coercions.coerced)
    falls_back = staticmethod(fallback.applies)
    on_cpu = staticmethod(fallback.on_cpu)
    break_graph = staticmethod(fallback.break_graph)

    def check_placement(self) -> None:
        """The device is the program's to use."""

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
