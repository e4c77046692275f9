"""Turn one process's events into the entries of its book."""

import itertools
import threading
import traceback
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from localneuron import errors, events
from localneuron.errors import LocalNeuronError, Notice, Source, user_source
from localneuron.runtime import step_parts
from localneuron.runtime.artifact import Artifact
from localneuron.runtime.journal import graphs
from localneuron.runtime.journal.book import Book, Entry, Plan
from localneuron.runtime.journal.graphs import Known
from localneuron.runtime.journal.studies import Studies

_MOST_PROFILED = 32  # Graphs.
_LONGEST_TEXT = 2000
_MEMORY_FAILURES = ("XCG815", "Failed to alloc")


class Recorder:
    def __init__(self, folder: Path) -> None:
        self.plan, self.folder = Plan.read(folder), folder
        self.forget()

    def forget(self) -> None:
        """Start afresh, as a forked child must. Its book is made when it has something to say."""
        self._book: Book | None = None
        self._lock = threading.RLock()
        self._profiled, self._order = itertools.count(), itertools.count(1)
        self._studies = Studies(self.plan, lambda: self.book)
        self._is_marking = False  # The next execution ends a step.
        self._begin_step()

    def _begin_step(self) -> None:
        self._launches: Counter[str] = Counter()
        self._syncs: Counter[Source | None] = Counter()
        self._moved, self._batch = 0, 0
        self._has_parts = False  # What it uploads is then no whole batch.

    @property
    def book(self) -> Book:
        if self._book is None:
            self._book = Book(self.folder)
        return self._book

    def _note(self, kind: str, key: Hashable, amount: int = 1, **fields: Any) -> None:
        self.book.add((kind, key), lambda: {"kind": kind, **fields}, amount)

    def hear(self, event: object) -> None:
        with self._lock:
            match event:
                case events.Launch():
                    self._launched(event)
                case events.Built():
                    self._built(event)
                case events.Step():
                    self._is_marking = True
                case events.Transfer():
                    self._moved += event.nbytes
                    self._is_marking &= not event.to_device
                    self._batch = (event.to_device and len(event.shape) > 1 and event.shape[0]) or self._batch
                case events.Sync(source):
                    self._is_marking = False
                    self._syncs[source] += 1
                case events.Fallback(operator, source):
                    self._is_marking = False
                    self._note("fallback", event, operator=operator, source=source)
                case events.Refused():
                    self._note("refused", event, **event._asdict())
                # Graphs that reads cut out of one step differ in their lines, without any branch.
                case events.Recompile() if self._is_marking or event.change != "branch":
                    self._note("recompile", event.graph, **event._asdict())
                case events.Usage(core, nbytes):
                    self.book.raise_to(("peak", core), lambda: {"kind": "peak", "core": core}, nbytes)
                case events.Demand(nbytes):
                    self.book.raise_to("demand", lambda: {"kind": "demand"}, nbytes)
                case Notice(kind=kind) if kind:
                    self._differed(event)
                case Notice():
                    self._noticed(event)
                case _ if hear := getattr(self._studies, "hear", None):
                    hear(event)

    def _differed(self, notice: Notice) -> None:
        fields = {name: getattr(notice, name) for name in ("severity", "fix", "source")}
        fields |= {"text": notice.text[:_LONGEST_TEXT], "cause": notice.cause[:_LONGEST_TEXT]}
        key = notice.kind, notice.source, notice.fix or notice.text
        self._note("difference", key, finding=notice.kind, **fields)

    def _noticed(self, notice: Notice) -> None:
        is_memory = any(words in notice.text for words in _MEMORY_FAILURES)

        def describe() -> Entry:
            return {
                "kind": "error" if notice.error else "warning",
                "is_refusal": issubclass(notice.error or object, errors.DeviceError),
                "topic": "memory" if is_memory else notice.topic,
                "text": notice.text[:_LONGEST_TEXT],
                "cause": notice.cause[:_LONGEST_TEXT],
                "fix": notice.fix,
                "source": notice.source,
            }

        key = notice.error, notice.source, notice.fix
        self.book.add(key, describe)
        if notice.error:
            # Its count says how late it last happened, for the last error is the one that ends a process.
            self.book.raise_to((key, "last"), lambda: describe() | {"kind": "latest"}, next(self._order))

    def crashed(self, error: BaseException) -> None:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not errors.is_internal(f.filename)]
        source = Source(frames[-1].filename, frames[-1].lineno or 0) if frames else None
        is_ours = isinstance(error, LocalNeuronError) or "[localneuron]" in f"{error}{error.__cause__}"
        with self._lock:
            text = f"{type(error).__name__}: {str(error).strip()}"[:_LONGEST_TEXT]
            self._note("crash", None, text=text, source=source, is_ours=is_ours)

    def _built(self, event: events.Built) -> None:
        artifact, is_lazy = event.artifact, event.example is None
        about = graphs.known[artifact] = Known(
            event.name, user_source(), is_lazy, graphs.present_lines(event)
        )
        self._count(artifact, about, executions=0)
        self._studies.built(event)

    def _count(self, artifact: Artifact, about: Known, executions: int) -> str:
        def describe() -> Entry:
            return graphs.describe(
                artifact, about, self.plan.instances, next(self._profiled) < _MOST_PROFILED
            )

        name = graphs.id_of(artifact)
        self.book.add(name, describe, executions)
        return name

    def _launched(self, event: events.Launch) -> None:
        artifact = event.artifact
        about = graphs.known.get(artifact)
        if about is None:
            about = graphs.known[artifact] = Known("loaded model", user_source())
            self._studies.loaded(artifact)
        name = self._count(artifact, about, executions=1)
        self._studies.launched(event)
        if about.is_lazy:
            self._launches[name] += 1
            if step_parts.current.get() is not None:
                self._has_parts, self._is_marking = True, False
            elif self._is_marking:
                self._end_step()

    def _end_step(self) -> None:
        launches = tuple(self._launches.items())
        batch = 0 if self._has_parts else self._batch
        key = launches, self._moved, batch
        self._note("step", key, graphs=dict(launches), host_bytes=self._moved, batch=batch or None)
        for source, count in self._syncs.items():
            self._note("sync", source, count, source=source)
        self._is_marking = False
        self._begin_step()
