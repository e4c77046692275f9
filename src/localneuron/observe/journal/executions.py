"""Journal the graphs that a process compiles and runs, and a lazy framework's steps and graph breaks."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from localneuron import events, settings
from localneuron.device.artifact import Artifact
from localneuron.device.eager import Measured, Operated, Paused
from localneuron.errors import Source, user_source
from localneuron.events import EventBus
from localneuron.observe import stack, step_parts
from localneuron.observe.journal import breaks, graphs
from localneuron.observe.journal.eager import Eager, Stretch
from localneuron.observe.journal.entries import Entry, JournalWriter, Plan
from localneuron.observe.journal.graphs import GraphInfo
from localneuron.observe.journal.requests import Requests
from localneuron.observe.journal.studies import Studies
from localneuron.observe.recompiles import Recompiles
from localneuron.observe.stack import Callers
from localneuron.targets import releases

_MOST_PROFILED = 32  # Graphs.
_SHARDED_CALL = "/localneuron/libraries/sharded/model.py", "forward"


class Steps:
    def __init__(self, journal: Callable[[], JournalWriter], known_callers: stack.Callers) -> None:
        self._journal, self._callers = journal, known_callers
        self._is_marking = False  # The next execution ends a step.
        self._break: Source | None = None  # The line that asks for the next execution, if it is no step.
        self._begin_step()

    def _begin_step(self) -> None:
        self._launches: Counter[str] = Counter()
        self._syncs: Counter[Hashable] = Counter()
        self._moved, self._batch = 0, 0
        self._has_parts = False  # What it uploads is then no whole batch.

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

    def launched(self, graph: str) -> None:
        self._launches[graph] += 1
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
        batch = 0 if self._has_parts else self._batch
        key = launches, self._moved, batch
        self._note("step", key, graphs=dict(launches), host_bytes=self._moved, batch=batch or None)
        for sync, count in self._syncs.items():
            self._note("sync", sync, count)
        self._is_marking = False
        self._begin_step()


def _name_of_loaded() -> str:
    """Name a loaded model. A NEFF holds no name, but a model of several graphs has a key for each."""
    frame = stack.outermost_call([_SHARDED_CALL])
    return stack.local_variable(frame, "bucket").key if frame else "loaded model"


class Executions:
    def __init__(
        self, plan: Plan, journal: Callable[[], JournalWriter], callers: Callers, bus: EventBus
    ) -> None:
        self._recompiles = bus.observer(Recompiles)
        self._plan, self._journal, self._callers = plan, journal, callers
        self._profiled = itertools.count()
        self._studies, self._steps, self._requests = (
            Studies(plan, journal),
            Steps(journal, callers),
            Requests(journal),
        )
        self._reused = ""  # The graph that the next launch runs, if a lazy framework has said so.
        self._eager = Eager(plan, journal, callers, self._stretch_ended)

    def close(self) -> None:
        self._eager.close()

    def _stretch_ended(self, stretch: Stretch) -> None:
        if stretch.generates and stack.outermost_call([stack.GENERATE]):
            self._requests.launched(stretch.graph, False, stretch.has_matmuls)
        self._steps.launched(stretch.graph)

    def on_event(self, event: object) -> None:
        match event:
            case events.Launch():
                self._launched(event)
            case Operated():
                self._eager.operated(event)
            case Measured(entry):
                self._eager.add_finding(entry)
            case Paused(is_step):
                self._eager.paused(event)
                if is_step:
                    self._steps.end_step()
            case events.GraphBreak():
                breaks.note(self._journal(), self._callers, event)
            case events.Built():
                self._built(event)
            case events.Reuse(name):
                self._reused = name
                self._recompiles.explain_again(name)
            case _:
                self._steps.on_event(event)
                self._studies.on_event(event)

    def is_lazy(self, event: events.Built | events.Launch) -> bool:
        if isinstance(event, events.Built):
            return event.example is None
        return about.is_lazy if (about := graphs.known.get(event.artifact)) else bool(self._reused)

    def _built(self, event: events.Built) -> None:
        artifact, is_lazy = event.artifact, event.example is None
        about = graphs.known[artifact] = GraphInfo(
            event.name, user_source(), is_lazy, graphs.current_lines(event)
        )
        self._count(event, about, executions=0)
        self._studies.built(event)

    def _count(self, event: events.Built | events.Launch, about: GraphInfo, executions: int) -> str:
        artifact: Artifact = event.artifact

        def describe() -> Entry:
            in_detail = next(self._profiled) < _MOST_PROFILED
            instances = self._plan.instances
            if settings.IMPLIED_RELEASE.get() and settings.LAUNCHED.get() == "default":
                instances = list(dict.fromkeys([releases.instance_name(), *instances]))  # An import chose it.
            return graphs.describe(artifact, about, instances, in_detail)

        name = graphs.id_of(artifact)
        self._journal().add(name, describe, executions)
        if roles := event.roles:
            self._journal().add(("roles", name), lambda: graphs.describe_roles(artifact, roles))
        return name

    def _launched(self, event: events.Launch) -> None:
        artifact, reused, self._reused = event.artifact, self._reused, ""
        about = graphs.known.get(artifact)
        if about is None:
            about = graphs.known[artifact] = GraphInfo(
                reused or _name_of_loaded(), user_source(), bool(reused)
            )
        name = self._count(event, about, executions=1)
        self._requests.launched(name, about.is_lazy, artifact.compiled.schedule.flops > 0)
        if about.is_lazy:
            self._steps.launched(name)
