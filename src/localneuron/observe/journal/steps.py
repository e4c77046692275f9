"""Journal a lazy or eager framework's steps, and the reads and fallbacks that break them."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from localneuron import events
from localneuron.device.collectives.observed import Posted
from localneuron.errors import Source
from localneuron.observe import stack, step_parts
from localneuron.observe.journal.entries import JournalWriter

_LONGEST_TIMELINE = 2**16  # A program that marks no steps never ends one.


class Steps:
    def __init__(self, journal: Callable[[], JournalWriter], known_callers: stack.Callers) -> None:
        self._journal, self._callers = journal, known_callers
        self._is_marking = False  # The next execution ends a step.
        self._break: Source | None = None  # The line that asks for the next execution, if it is no step.
        self.is_in_job = False  # Only a job's ranks wait for each other, and need a timeline.
        self._begin_step()

    def _begin_step(self) -> None:
        self._launches: Counter[str] = Counter()
        self._syncs: Counter[Hashable] = Counter()
        self._moved, self._batch = 0, 0
        self._samples = 0  # Of the batches whose gradients have been computed.
        self._has_parts = False  # What it uploads is then no whole batch.
        self.declared_samples = 0
        # The graphs in order, by name, with each eager call that is posted or awaited between them.
        self._timeline: list[str | dict[str, Any]] = []
        self._posts: Counter[str] = Counter()
        self._numbers: dict[int, tuple[Posted, int]] = {}  # By a call's `id`: its place in its channel.

    def _note(self, kind: str, key: Hashable, amount: int = 1, **fields: Any) -> None:
        self._journal().add((kind, key), lambda: {"kind": kind, "driver": stack.driver(), **fields}, amount)

    def on_event(self, event: object) -> None:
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
            # Graphs that breaks split off from one step differ in their lines, without any branch.
            case events.Recompile() if self._is_marking or event.change != "branch":
                self._note("recompile", event.graph, **event._asdict())

    def differentiated(self) -> None:
        """Count the latest batch. A step that accumulates gradients has several."""
        self._samples, self._batch = self._samples + self._batch, 0

    def _has_room(self) -> bool:
        return len(self._timeline) < _LONGEST_TIMELINE

    def posted(self, call: Posted, eager_seconds: Mapping[str, float]) -> None:
        """`eager_seconds` is the time, by instance, of the eager operators that are in no graph yet."""
        if self._has_room():
            self._numbers[id(call)] = call, self._posts[call.channel]
            self._posts[call.channel] += 1
            self._timeline.append({"channel": call.channel, "seconds": eager_seconds})

    def awaited(self, call: Posted, eager_seconds: Mapping[str, float]) -> None:
        if (posted := self._numbers.pop(id(call), None)) and self._has_room():
            waited = {"channel": call.channel, "ranks": call.ranks, "number": posted[1]}
            self._timeline.append(waited | {"seconds": eager_seconds})

    def launched(self, graph: str) -> None:
        self._launches[graph] += 1
        if self._has_room():
            self._timeline.append(graph)
        source, self._break = self._break, None
        if step_parts.current.get() is not None:
            self._has_parts, self._is_marking = True, False
            self._note("trigger", (graph, "part"), graph=graph, by="part", source=None)
        elif self._is_marking:
            self._note("trigger", (graph, "step"), graph=graph, by="step", source=None)
            self.end_step()
        elif source:
            self._note("trigger", (graph, source), graph=graph, by="break", source=source)

    def end_step(self) -> None:
        if not self._launches:  # An optimizer that wraps another ends each step twice.
            return
        launches = tuple(self._launches.items())
        batch = self.declared_samples or (0 if self._has_parts else self._samples or self._batch)
        fields: dict[str, Any] = {"graphs": dict(launches), "host_bytes": self._moved, "batch": batch or None}
        timeline = self._timeline if self.is_in_job else []
        self._note("step", (launches, self._moved, batch), timeline=timeline, **fields)
        for sync, count in self._syncs.items():
            self._note("sync", sync, count)
        self._is_marking = False
        self._begin_step()
