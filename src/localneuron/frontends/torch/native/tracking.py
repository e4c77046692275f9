"""Which eager operators have run on the device, and which on the CPU."""

from localneuron.frontends.torch.native import runtime


def _names(kind: str) -> list[str]:
    state = runtime.current()
    state.settle()
    return list(dict.fromkeys(work.name for work in state.calls if work.kind == kind))


def get_executed_ops() -> list[str]:
    return _names("execution")


def get_fallback_ops() -> list[str]:
    return _names("fallback")


def clear_op_tracking() -> None:
    state = runtime.current()
    state.settle()
    state.calls.clear()
