"""Turn one process's events into journal entries.

Every process of a check loads this module, so what needs the compiler is in `executions`.
"""

import gc
import threading
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localneuron import events
from localneuron.device.cores import Core
from localneuron.device.eager import Operated
from localneuron.errors import BACKWARD, LocalNeuronError, Notice, user_source
from localneuron.events import EventBus
from localneuron.observe import stack
from localneuron.observe.journal import failures
from localneuron.observe.journal.entries import LONGEST_TEXT, JournalWriter, Plan
from localneuron.observe.journal.failures import ErrorTracker
from localneuron.targets.chips import FIXED_CODE_BYTES

if TYPE_CHECKING:
    from localneuron.observe.journal.executions import Executions

_THRESHOLD_FOR_IMPORTS = 10_001  # Of new objects between two garbage collections.


def _replace_gc_threshold(old: int, new: int) -> bool:
    """Collections take a fifth of a script's imports, so they are rarer until it first uses the device.

    From then on they are as in a plain run, since they decide when device memory is freed.
    """
    young, *others = gc.get_threshold()
    if young == old:
        gc.set_threshold(new, *others)
    return young == old


def _exclude_earlier_tests(bus: EventBus, held: Sequence[Core]) -> dict[int, int]:
    """Forget the graphs of earlier tests in this process, and return the bytes that each core holds."""
    if not held:
        return {}
    from localneuron.device import ledger
    from localneuron.observe.recompiles import Recompiles

    bus.observer(Recompiles).start_afresh()
    return {
        core.id: sum(ledger.usage(core).values()) - FIXED_CODE_BYTES * len(core.physical) for core in held
    }


class Recorder:
    def __init__(self, folder: Path, bus: EventBus, held: Sequence[Core]) -> None:
        self.plan, self.folder, self._bus = Plan.read(folder), folder, bus
        self.reset()
        self._booked = _exclude_earlier_tests(bus, held)
        bus.subscribe(self.reset, events.Forked)
        self._is_backward = False  # The latest operator that was recorded is autograd's.
        self._gc_threshold = gc.get_threshold()[0]
        self._is_starting = self.plan.carries_on and not held and self._gc_threshold > 0
        if self._is_starting:
            _replace_gc_threshold(self._gc_threshold, _THRESHOLD_FOR_IMPORTS)

    def _end_start(self) -> None:
        # While a step is recorded, the front end has its own threshold in place of ours.
        self._is_starting &= not _replace_gc_threshold(_THRESHOLD_FOR_IMPORTS, self._gc_threshold)

    def reset(self, _: object = None) -> None:
        """Start afresh, as a forked child must. The files are created with the first entry."""
        self._journal: JournalWriter | None = None
        self._lock = threading.RLock()
        self._booked = {}
        self._is_flushing = False  # PyTorch has been asked to run what is pending, and has not yet.
        self._callers, self._failures = stack.Callers(), ErrorTracker(lambda: self.journal)
        self._executions: Executions | None = None

    @property
    def journal(self) -> JournalWriter:
        if self._journal is None:
            self._journal = JournalWriter(self.folder, self._callers.added_to)
        return self._journal

    @property
    def executions(self) -> "Executions":
        if self._executions is None:
            from localneuron.observe.journal.executions import Executions

            self._executions = Executions(self.plan, lambda: self.journal, self._callers, self._bus)
        return self._executions

    def close(self, is_moving: bool) -> None:
        """End the journal. With `is_moving`, what the process does next goes into another one."""
        self._bus.unsubscribe(self.reset)
        self._end_start()
        with self._lock:
            if self._executions:
                self._executions.close()
            self._failures.review()
            if is_moving:
                self.journal.add("left", lambda: {"kind": "left"})

    def released(self, error: LocalNeuronError) -> None:
        self._failures.released(error)

    def on_event(self, event: Any) -> None:
        if self._is_starting:
            self._end_start()
        if isinstance(event, failures.Exit):  # It must not wait for a thread that hangs with the lock.
            if self._executions and self._lock.acquire(blocking=False):
                self._executions.close()
                self._lock.release()
            return self._failures.exited(event)
        with self._lock:
            match event:
                case events.Recorded(source):
                    self._callers.recorded(source)
                    self._failures.recorded()
                    was_backward, self._is_backward = self._is_backward, source.module == BACKWARD
                    if self._is_backward and not was_backward:
                        self.executions.backward_began()
                case events.Step() | events.Sync():
                    self._is_flushing = True
                    self.executions.on_event(event)
                case events.Usage(core, nbytes):
                    own = nbytes - self._booked.get(core, 0)
                    self.journal.raise_to(("peak", core), lambda: {"kind": "peak", "core": core}, own)
                case events.Demand(nbytes):
                    self.journal.raise_to("demand", lambda: {"kind": "demand"}, nbytes)
                case events.Refused():
                    self._note("refused", event, True, **event._asdict(), driver=stack.driver())
                case Notice():
                    self._record_notice(event)
                case LocalNeuronError():
                    self._failures.raised(event)
                case failures.Crash():
                    self._failures.crashed(event)
                case Operated():
                    self._failures.device_used(is_flush=False)
                    self.executions.on_event(event)
                case events.Launch() | events.Built():
                    self._failures.device_used(self._is_flushing and self.executions.is_lazy(event))
                    self._is_flushing &= isinstance(event, events.Built)
                    if isinstance(event, events.Built) and event.example and (line := user_source()):
                        self._failures.trace_lines.add(line)
                    self.executions.on_event(event)
                case _:
                    self.executions.on_event(event)

    def _note(self, kind: str, key: Hashable, is_vital: bool, /, **fields: Any) -> None:
        key = kind, key, self._callers.of(fields["source"])
        self.journal.add_at(self.journal.slot(key, lambda: {"kind": kind, **fields}, is_vital))

    def _record_notice(self, notice: Notice) -> None:
        fields: dict[str, Any] = {"text": notice.text[:LONGEST_TEXT], "cause": notice.cause[:LONGEST_TEXT]}
        fields |= {"fix": notice.fix, "source": notice.source, "topic": notice.topic}
        key = notice.kind, notice.severity, notice.source, notice.fix or notice.text
        if notice.kind:
            is_error = notice.severity == "error"
            self._note("difference", key, is_error, finding=notice.kind, severity=notice.severity, **fields)
        else:
            self._note("warning", key, False, **fields)
