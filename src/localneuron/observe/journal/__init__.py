"""The journal: a log of what a process does on the device, for `check` and the pytest plugin to read."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from localneuron import differences, errors, events, handlers, settings
from localneuron.events import EventBus

if TYPE_CHECKING:
    from localneuron.compiler.refusals import Refusal
    from localneuron.device.cores import Core
    from localneuron.graph.ir import Graph, Node
    from localneuron.observe.journal.entries import Plan
    from localneuron.observe.journal.recorder import Recorder


class _Journal:
    """Holds the process's one recorder. It is not the simulation's, since errors arise outside any."""

    recorder: "Recorder | None" = None


class _Thread(threading.local):
    is_suspended = False


_thread = _Thread()


def _on_event(event: object) -> None:
    if _Journal.recorder and not _thread.is_suspended:
        with suppress(FileNotFoundError):  # A process may outlive the check that started it.
            _Journal.recorder.on_event(event)


def follow_setting(bus: EventBus, held: Sequence["Core"]) -> None:
    """Start, move or end this process's journal, as `LOCALNEURON_JOURNAL` says now. `held` are its cores."""
    folder = settings.JOURNAL.get()
    if _Journal.recorder and folder and _Journal.recorder.folder == Path(folder):
        return
    if _Journal.recorder:
        with suppress(FileNotFoundError):
            _Journal.recorder.close(is_moving=bool(folder) and _Journal.recorder.plan.carries_on)
    _Journal.recorder = None
    if folder and os.path.isdir(folder):
        from localneuron.observe.journal import failures
        from localneuron.observe.journal.recorder import Recorder

        _Journal.recorder = Recorder(Path(folder), bus, held)
        failures.watch_exits(_on_event)
    bus.journal = errors.witness = _on_event if _Journal.recorder else None
    errors.on_release = _Journal.recorder.released if _Journal.recorder else None
    differences.is_checking = _is_checking
    bus.announce(events.JournalMoved())


def current_plan() -> "Plan | None":
    """Return what `check` asks of this process, if it keeps a journal."""
    return _Journal.recorder.plan if _Journal.recorder else None


def note_exit(status: int) -> None:
    """Record an exit that Python's own hooks do not see: that of a C program which embeds it."""
    if _Journal.recorder:
        from localneuron.observe.journal.failures import Exit

        _on_event(Exit(status, None, is_worker=False))


@contextmanager
def suspended() -> Iterator[None]:
    """Stop journaling on this thread, for code that only probes the compiler and expects refusals."""
    outer, _thread.is_suspended = _thread.is_suspended, True
    try:
        yield
    finally:
        _thread.is_suspended = outer


def _is_checking() -> bool:
    return _Journal.recorder is not None and _Journal.recorder.plan.carries_on and not _thread.is_suspended


def carries_on() -> bool:
    """Return whether to record a refusal and use a stand-in. A program that would catch the error gets it."""
    return _is_checking() and not handlers.would_catch(errors.DeviceError)


def runnable(graph: "Graph") -> "Graph":
    if not carries_on():
        return graph
    from localneuron.compiler import refusals
    from localneuron.compiler.passes import stand_in

    def report(node: "Node", refusal: "Refusal") -> None:
        name = refusals.label(node)
        _on_event(
            events.Refused(
                name, refusals.lack_of(refusal), refusals.fix_for(refusal, node.source), node.source
            )
        )

    return stand_in.with_stand_ins(graph, report)
