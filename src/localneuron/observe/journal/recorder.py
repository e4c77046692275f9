"""Turn one process's events into the entries of its book.

Every process of a check loads this module, so what needs the compiler is in `executions`.
"""

import threading
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localneuron import events
from localneuron.device.cores import Core
from localneuron.errors import LocalNeuronError, Notice
from localneuron.events import EventBus
from localneuron.observe import stack
from localneuron.observe.journal import failures
from localneuron.observe.journal.entries import LONGEST_TEXT, JournalWriter, Plan
from localneuron.observe.journal.failures import ErrorTracker
from localneuron.targets.chips import FIXED_CODE_BYTES

if TYPE_CHECKING:
    from localneuron.observe.journal.executions import Executions


def _set_past_aside(bus: EventBus, held: Sequence[Core]) -> dict[int, int]:
    """A test's journal begins in a process that has run other tests. Gives the bytes that each core holds."""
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
        self.forget()
        self._booked = _set_past_aside(bus, held)
        bus.subscribe(self.forget, events.Forked)

    def forget(self, _: object = None) -> None:
        """Start afresh, as a forked child must. Its book is made when it has something to say."""
        self._book: JournalWriter | None = None
        self._lock = threading.RLock()
        self._booked = {}
        self._callers, self._failures = stack.Callers(), ErrorTracker(lambda: self.book)
        self._executions: Executions | None = None

    @property
    def book(self) -> JournalWriter:
        if self._book is None:
            self._book = JournalWriter(self.folder, self._callers.added_to)
        return self._book

    @property
    def executions(self) -> "Executions":
        if self._executions is None:
            from localneuron.observe.journal.executions import Executions

            self._executions = Executions(self.plan, lambda: self.book, self._callers, self._bus)
        return self._executions

    def close(self, is_moving: bool) -> None:
        """If `is_moving`, what the process does next goes into another journal."""
        self._bus.unsubscribe(self.forget)
        with self._lock:
            self._failures.review()
            if is_moving:
                self.book.add("left", lambda: {"kind": "left"})

    def released(self, error: LocalNeuronError) -> None:
        self._failures.released(error)

    def hear(self, event: Any) -> None:
        if isinstance(event, failures.Exit):  # It must not wait for a thread that hangs with the lock.
            return self._failures.exited(event)
        with self._lock:
            match event:
                case events.Recorded(source):
                    self._callers.recorded(source)
                case events.Usage(core, nbytes):
                    own = nbytes - self._booked.get(core, 0)
                    self.book.raise_to(("peak", core), lambda: {"kind": "peak", "core": core}, own)
                case events.Demand(nbytes):
                    self.book.raise_to("demand", lambda: {"kind": "demand"}, nbytes)
                case events.Refused():
                    self._note("refused", event, True, **event._asdict(), driver=stack.driver())
                case Notice():
                    self._noticed(event)
                case LocalNeuronError():
                    self._failures.raised(event)
                case failures.Crash():
                    self._failures.crashed(event)
                case events.Launch():
                    self._failures.went_on()
                    self.executions.hear(event)
                case _:
                    self.executions.hear(event)

    def _note(self, kind: str, key: Hashable, is_vital: bool, /, **fields: Any) -> None:
        key = kind, key, self._callers.of(fields["source"])
        self.book.add_at(self.book.slot(key, lambda: {"kind": kind, **fields}, is_vital))

    def _noticed(self, notice: Notice) -> None:
        fields: dict[str, Any] = {"text": notice.text[:LONGEST_TEXT], "cause": notice.cause[:LONGEST_TEXT]}
        fields |= {"fix": notice.fix, "source": notice.source, "topic": notice.topic}
        key = notice.kind, notice.severity, notice.source, notice.fix or notice.text
        if notice.kind:
            is_error = notice.severity == "error"
            self._note("difference", key, is_error, finding=notice.kind, severity=notice.severity, **fields)
        else:
            self._note("warning", key, False, **fields)
