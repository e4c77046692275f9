"""Failed executions on demand, so that a program's error handling can be tested.

    with faults.inject("hbm", execution=3):
        serve(requests)

`LOCALNEURON_FAULT=hbm,execution=3` does the same to a program that is left unchanged.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from localneuron import differences, settings
from localneuron.device import instance
from localneuron.runtime_log import log
from localneuron.status import NrtError, Status

differences.Harmless(
    "An injected fault fails only the executions that it names, and leaves the core usable.", "manual"
)


class Place(Protocol):
    """Where an execution runs. A `cores.Core` is one."""

    index: int
    id: int
    device: int
    nc: int


class _Kind(NamedTuple):
    status: Status
    text: str


_FATAL = "(FATAL-RT-UNDEFINED-STATE)"
_REPLACE = "Please terminate or stop/start this instance to prevent future impact from the hardware error."
_KINDS = {
    "sram": _Kind(
        Status.EXEC_HW_ERR_NC_UE,
        _FATAL
        + " [ND {device}][NC {nc}] Uncorrectable memory error is detected, metadata: 0x16. "
        + _REPLACE,
    ),
    "hbm": _Kind(
        Status.EXEC_HW_ERR_HBM_UE,
        f"{_FATAL} Uncorrectable HBM memory error is detected. Execution results may be invalid. {_REPLACE}",
    ),
    "dma": _Kind(
        Status.EXEC_HW_ERR_DMA_ABORT, "[MLA {device}][NC {nc}] DMA TX engine 0 is in an abort state"
    ),
    "collectives": _Kind(
        Status.EXEC_HW_ERR_COLLECTIVES,
        _FATAL + " missing collectives status on Neuron Device {device} NC {nc}, model {model_id}"
        " - suspected hang in collectives operation 0 out of 1",
    ),
    "timeout": _Kind(
        Status.TIMEOUT,
        _FATAL + " inference timeout ({timeout_ms} ms) on Neuron Device {device} NC {nc},"
        " waiting for execution completion notification",
    ),
    "numerical": _Kind(
        Status.EXEC_COMPLETED_WITH_NUM_ERR,
        "Error notifications found on NC {nc} of Neuron Device {device}: INFER_ERROR_SUBTYPE_NUMERICAL",
    ),
}


@dataclass(eq=False)
class Fault:
    """An armed fault. `fired` counts the executions that it has failed."""

    plan: settings.FaultPlan
    armed_by: str
    seen: int = 0
    fired: int = 0


_lock = threading.Lock()
_armed: list[Fault] = []


@contextmanager
def inject(kind: str, *, execution: int = 1, core: int | None = None, times: int = 1) -> Iterator[Fault]:
    """Within the block, fail `times` executions in a row from number `execution` on, in any thread.

    `kind` is sram, hbm, dma, collectives, timeout or numerical. With `core`, which is numbered across the
    instance, only the executions on that core count.
    """
    if kind not in _KINDS:
        raise ValueError(f"Unknown fault {kind!r}: choose from {', '.join(_KINDS)}")
    if execution < 1 or times < 1 or (core is not None and core < 0):
        raise ValueError("execution and times start at 1, and core at 0")
    fault = Fault(settings.FaultPlan(kind, execution, core, times), "faults.inject()")
    with _lock:
        _armed.append(fault)
    try:
        yield fault
    finally:
        with _lock:
            _armed.remove(fault)


def read_setting() -> None:
    """Arm the fault that the environment asks for, in place of any that it asked for before."""
    plan, name = settings.FAULT.get(), settings.FAULT.name
    with _lock:
        _armed[:] = [fault for fault in _armed if fault.armed_by != name]
        if plan is not None:
            _armed.append(Fault(plan, name))


def are_armed() -> bool:
    return bool(_armed)


def check(core: Place, model_name: str, model_id: int) -> None:
    """Count an execution that is about to start, and raise if it is one that should fail."""
    if not _armed:
        return
    with _lock:
        due = None
        for fault in _armed:
            if fault.plan.core in (None, core.id):
                fault.seen += 1
                if 0 <= fault.seen - fault.plan.execution < fault.plan.times:
                    due = fault
        if due is None:
            return
        due.fired += 1
    raise failure(
        due.plan.kind,
        core,
        model_id,
        cause=f"{due.armed_by} injected this {due.plan.kind} fault into an execution of {model_name}",
        fix="Nothing is wrong with the model. Remove the injection to run it.",
    )


def failure(
    kind: str, core: Place, model_id: int, *, cause: str, fix: str = "", timeout_seconds: float | None = None
) -> NrtError:
    """Log the device's lines for a failed execution, injected or not, and return the error to raise."""
    status, template = _KINDS[kind]
    seconds = (
        timeout_seconds or settings.RT_EXEC_TIMEOUT.get() or instance.instance_type().exec_timeout_seconds
    )
    text = template.format(
        device=core.device, nc=core.nc, model_id=model_id, timeout_ms=round(seconds * 1000)
    )
    outcome = f"Inference completed with err: {status.value}"
    log("ERROR", "TDRV", "exec_consume_infer_status_notifications", text)
    log("ERROR", "NMGR", "dlr_infer", f"{outcome}. mode->h_nn={model_id}, start_nc={core.index}, nc_count=1")
    return NrtError(status, f"{text}\n{outcome}", cause=cause, fix=fix)


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
