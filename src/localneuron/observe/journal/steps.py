"""Journal a lazy framework's steps, and what breaks them into several graphs."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from localneuron import events
from localneuron.errors import Source
from localneuron.observe import step_parts
from localneuron.observe.journal import callers
from localneuron.observe.journal.book import Book


class Steps:
    def __init__(self, book: Callable[[], Book], known_callers: callers.Callers) -> None:
        self._book, self._callers = book, known_callers
        self._is_marking = False  # The next execution ends a step.
        self._break: Source | None = None  # The line that asks for the next execution, if it is no step.
        self._begin_step()

    def _begin_step(self) -> None:
        self._launches: Counter[str] = Counter()
        self._syncs: Counter[Hashable] = Counter()
        self._moved, self._batch = 0, 0
        self._has_parts = False  # What it uploads is then no whole batch.

    def _note(self, kind: str, key: Hashable, amount: int = 1, **fields: Any) -> None:
        self._book().add((kind, key), lambda: {"kind": kind, "driver": callers.driver(), **fields}, amount)

    def hear(self, event: object) -> None:
        match event:
            case events.Step():
                self._is_marking, self._break = True, None
            case events.Transfer():
                self._moved += event.nbytes
                self._is_marking &= not event.to_device
                self._batch = (event.to_device and len(event.shape) > 1 and event.shape[0]) or self._batch
            case events.Sync(source):
                self._is_marking, self._break = False, source
                # The entry is written now, while the caller is on the stack, and counted when the step ends.
                sync = source, self._callers.of(source)
                self._note("sync", sync, 0, source=source)
                self._syncs[sync] += 1
            case events.Fallback(operator, source) if operator != events.SCALAR_READ:
                self._is_marking, self._break = False, source
                key = event, self._callers.of(source)
                self._note("fallback", key, operator=operator, source=source)
            # Graphs that reads cut out of one step differ in their lines, without any branch.
            case events.Recompile() if self._is_marking or event.change != "branch":
                self._note("recompile", event.graph, **event._asdict())

    def launched(self, graph: str) -> None:
        self._launches[graph] += 1
        source, self._break = self._break, None
        if step_parts.current.get() is not None:
            self._has_parts, self._is_marking = True, False
            self._note("cut", (graph, "part"), graph=graph, by="part", source=None)
        elif self._is_marking:
            self._note("cut", (graph, "step"), graph=graph, by="step", source=None)
            self._end_step()
        elif source:
            self._note("cut", (graph, source), graph=graph, by="break", source=source)

    def _end_step(self) -> None:
        launches = tuple(self._launches.items())
        batch = 0 if self._has_parts else self._batch
        key = launches, self._moved, batch
        self._note("step", key, graphs=dict(launches), host_bytes=self._moved, batch=batch or None)
        for sync, count in self._syncs.items():
            self._note("sync", sync, count)
        self._is_marking = False
        self._begin_step()
