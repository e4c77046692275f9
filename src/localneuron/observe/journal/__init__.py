"""Note what a process does on the device, for `localneuron check` and the pytest plugin to read."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from localneuron import differences, errors, events, handlers, settings

if TYPE_CHECKING:
    from localneuron.compiler.operators import Refusal
    from localneuron.graph.ir import Graph, Node
    from localneuron.observe.journal.recorder import Recorder

_recorder: "Recorder | None" = None


class _Thread(threading.local):
    is_suspended = False


_thread = _Thread()


def _hear(event: object) -> None:
    if _recorder and not _thread.is_suspended:
        with suppress(FileNotFoundError):  # A process may outlive the check that started it.
            _recorder.hear(event)


def follow_setting() -> None:
    """Start, move or end this process's journal, as `LOCALNEURON_JOURNAL` says now."""
    global _recorder
    folder = settings.JOURNAL.get()
    if _recorder and folder and _recorder.folder == Path(folder):
        return
    if _recorder:
        with suppress(FileNotFoundError):
            _recorder.close(is_moving=bool(folder) and _recorder.plan.carries_on)
    _recorder = None
    if folder and os.path.isdir(folder):
        from localneuron.observe.journal import endings
        from localneuron.observe.journal.recorder import Recorder

        _recorder = Recorder(Path(folder))
        endings.watch(_hear)
    events.observer = errors.witness = _hear if _recorder else None
    errors.on_release = _recorder.released if _recorder else None
    differences.is_checking = _is_checking


@contextmanager
def suspended() -> Iterator[None]:
    """For what only tries the compiler out, and expects to be refused."""
    outer, _thread.is_suspended = _thread.is_suspended, True
    try:
        yield
    finally:
        _thread.is_suspended = outer


def _is_checking() -> bool:
    return _recorder is not None and _recorder.plan.carries_on and not _thread.is_suspended


def carries_on() -> bool:
    """Whether a refused operator is to be noted and stood in for. A program that would catch it gets it."""
    return _is_checking() and not handlers.would_catch(errors.DeviceError)


def runnable(graph: "Graph") -> "Graph":
    if not carries_on():
        return graph
    from localneuron.compiler.passes import legality, stand_in

    def report(node: "Node", refusal: "Refusal") -> None:
        name = legality.label(node)
        events.observe(
            events.Refused(name, refusal.what, legality.fix_for(refusal, node.source), node.source)
        )

    return stand_in.with_stand_ins(graph, report)


def _after_fork() -> None:
    if _recorder:
        _recorder.forget()


os.register_at_fork(after_in_child=_after_fork)
