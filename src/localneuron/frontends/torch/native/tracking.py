"""Which eager operators have run on the device, and which on the CPU."""

from typing import Any

from localneuron.frontends.torch.native import runtime
from localneuron.settings import native_torch as settings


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


def get_concatenated_ops() -> dict[str, Any]:
    """Return the groups of eager operators that were fused. Here none is, so all three tables are empty."""
    return {}


get_concatenated_op_execution_counts = get_concatenation_profiles = get_concatenated_ops


def get_concatenation_status() -> dict[str, Any]:
    return {
        "enabled": settings.CONCATENATION.get(),
        "concatenated_ops_in_executed": [],
        "individual_ops_in_executed": get_executed_ops(),
        "concatenated_groups_tracked": 0,
        "is_active": False,
        "diagnosis": "localneuron launches each eager operator by itself.",
    }
