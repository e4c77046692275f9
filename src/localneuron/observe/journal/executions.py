"""Journal the graphs that a process builds and runs."""

import itertools
from collections.abc import Callable

from localneuron import events
from localneuron.device.artifact import Artifact
from localneuron.errors import user_source
from localneuron.events import EventBus
from localneuron.observe.journal import frames, graphs
from localneuron.observe.journal.book import Book, Entry, Plan
from localneuron.observe.journal.callers import Callers
from localneuron.observe.journal.graphs import Known
from localneuron.observe.journal.requests import Requests
from localneuron.observe.journal.steps import Steps
from localneuron.observe.journal.studies import Studies
from localneuron.observe.recompiles import Recompiles

_MOST_PROFILED = 32  # Graphs.
_SHARDED_CALL = "/localneuron/libraries/sharded/model.py", "forward"


def _name_of_loaded() -> str:
    """A NEFF holds no name, but a model of several graphs has a key for each."""
    frame = frames.outermost([_SHARDED_CALL])
    return frames.read(frame, "bucket").key if frame else "loaded model"


class Executions:
    def __init__(self, plan: Plan, book: Callable[[], Book], callers: Callers, bus: EventBus) -> None:
        self._recompiles = bus.observer(Recompiles)
        self._plan, self._book = plan, book
        self._profiled = itertools.count()
        self._studies, self._steps, self._requests = Studies(plan, book), Steps(book, callers), Requests(book)
        self._reused = ""  # The graph that the next launch runs, if a lazy framework has said so.

    def hear(self, event: object) -> None:
        match event:
            case events.Launch():
                self._launched(event)
            case events.Built():
                self._built(event)
            case events.Reuse(name):
                self._reused = name
                self._recompiles.explain_again(name)
            case _:
                self._steps.hear(event)
                self._studies.hear(event)

    def _built(self, event: events.Built) -> None:
        artifact, is_lazy = event.artifact, event.example is None
        about = graphs.known[artifact] = Known(
            event.name, user_source(), is_lazy, graphs.present_lines(event)
        )
        self._count(event, about, executions=0)
        self._studies.built(event)

    def _count(self, event: events.Built | events.Launch, about: Known, executions: int) -> str:
        artifact: Artifact = event.artifact

        def describe() -> Entry:
            in_detail = next(self._profiled) < _MOST_PROFILED
            return graphs.describe(artifact, about, self._plan.instances, in_detail)

        name = graphs.id_of(artifact)
        self._book().add(name, describe, executions)
        if roles := event.roles:
            self._book().add(("roles", name), lambda: graphs.describe_roles(artifact, roles))
        return name

    def _launched(self, event: events.Launch) -> None:
        artifact, reused, self._reused = event.artifact, self._reused, ""
        about = graphs.known.get(artifact)
        if about is None:
            about = graphs.known[artifact] = Known(reused or _name_of_loaded(), user_source(), bool(reused))
        name = self._count(event, about, executions=1)
        self._requests.launched(name, about.is_lazy, artifact.compiled.schedule.flops > 0)
        if about.is_lazy:
            self._steps.launched(name)
