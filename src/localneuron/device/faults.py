"""Failed executions: the device's message for each kind of failure, and fault injection."""

import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from localneuron import differences, settings
from localneuron.device.cores import Core
from localneuron.errors import HostError
from localneuron.files import atomic_write, make_folder
from localneuron.locks import fork_safe
from localneuron.runtime_log import log
from localneuron.status import NrtError, Status

differences.Harmless(
    "An injected fault fails only the executions that it names, and leaves the core usable.", "manual"
)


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


class Injections:
    """The faults that a user has armed."""

    def __init__(self) -> None:
        self._lock = fork_safe(threading.Lock())
        self._armed: list[Fault] = []

    @contextmanager
    def inject(self, plan: settings.FaultPlan) -> Iterator[Fault]:
        kind, execution, core, times = plan
        if kind not in _KINDS:
            raise ValueError(f"Unknown fault {kind!r}: choose from {', '.join(_KINDS)}")
        if execution < 1 or times < 1 or (core is not None and core < 0):
            raise ValueError("execution and times start at 1, and core at 0")
        fault = Fault(plan, "faults.inject()")
        with self._lock:
            self._armed.append(fault)
        try:
            yield fault
        finally:
            with self._lock:
                self._armed.remove(fault)

    def read_setting(self) -> None:
        """Arm the fault that the environment asks for, in place of any that it asked for before."""
        plan, name = settings.FAULT.get(), settings.FAULT.name
        with self._lock:
            self._armed[:] = [fault for fault in self._armed if fault.armed_by != name]
            if plan is not None:
                self._armed.append(Fault(plan, name))

    def are_armed(self) -> bool:
        return bool(self._armed)

    def check(self, core: Core, model_name: str, model_id: int) -> None:
        """Count an execution that is about to start, and raise if it is one that should fail."""
        if not self._armed:
            return
        with self._lock:
            due = None
            for fault in self._armed:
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
    kind: str, core: Core, model_id: int, *, cause: str, fix: str = "", timeout_seconds: float | None = None
) -> NrtError:
    """Log the device's lines for a failed execution, injected or not, and return the error to raise."""
    status, template = _KINDS[kind]
    seconds = timeout_seconds or settings.RT_EXEC_TIMEOUT.get() or core.instance.chip.exec_timeout_seconds
    text = template.format(
        device=core.device, nc=core.nc, model_id=model_id, timeout_ms=round(seconds * 1000)
    )
    outcome = f"Inference completed with err: {status.value}"
    log("ERROR", "TDRV", "exec_consume_infer_status_notifications", text)
    log("ERROR", "NMGR", "dlr_infer", f"{outcome}. mode->h_nn={model_id}, start_nc={core.index}, nc_count=1")
    return NrtError(status, f"{text}\n{outcome}", cause=cause, fix=fix)


def dump_inputs(inputs: Sequence[Any], model_name: str, model_id: int) -> None:
    """Save the inputs of a failed execution, as `NEURON_RT_DBG_DUMP_INPUTS_ON_ERR` asks."""
    # The model's name comes last: it marks the dump as complete.
    files = {f"input{i}.bin": array.tobytes() for i, array in enumerate(inputs)}
    files["model_name.txt"] = model_name.encode()
    try:
        folder = make_folder(os.path.abspath(f"input_dump_{secrets.randbelow(2**31)}_h_nn_{model_id}"))
        for name, data in files.items():
            with atomic_write(folder / name) as file:
                file.write(data)
        outcome = f"{len(inputs)} input tensors were dumped successfully to directory {folder}"
    except HostError as error:
        outcome = f"{error.text}: {error.cause}"  # The execution's own error matters more.
    log("ERROR", "TDRV", "tensor_dump_inputs", f"{outcome}. Model name is {model_name}")
