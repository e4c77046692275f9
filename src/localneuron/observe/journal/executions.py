"""Journal the graphs that a process compiles and runs, and a lazy framework's steps and graph breaks."""

import itertools
from collections.abc import Callable

from localneuron import events, settings
from localneuron.device.artifact import Artifact
from localneuron.device.collectives.observed import Awaited, Joined, Posted, SharedBatch, Trained
from localneuron.device.eager import Measured, Operated, Paused, WeightMade
from localneuron.errors import BACKWARD, user_source
from localneuron.events import EventBus
from localneuron.observe import stack
from localneuron.observe.journal import breaks, graphs
from localneuron.observe.journal.eager import Eager, Stretch
from localneuron.observe.journal.entries import Entry, JournalWriter, Plan
from localneuron.observe.journal.graphs import GraphInfo
from localneuron.observe.journal.ranks import Ranks
from localneuron.observe.journal.requests import Requests
from localneuron.observe.journal.steps import Steps
from localneuron.observe.journal.studies import Studies
from localneuron.observe.recompiles import Recompiles
from localneuron.observe.stack import Callers
from localneuron.targets import releases

_MOST_PROFILED = 32  # Graphs.
_SHARDED_CALL = "/localneuron/libraries/sharded/model.py", "forward"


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
        self._ranks = Ranks(journal)
        self._differentiating: set[str] = set()  # The graphs that have a backward pass.
        self._records_backward = False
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
                self._ranks.operated(event)
                if event.source and event.source.module == BACKWARD:
                    self._differentiated()
            case Joined():
                self._steps.is_in_job = True
                self._ranks.joined(event)
            case Posted():
                self._ranks.posted(event)
                self._steps.posted(event, self._eager.seconds_so_far())
            case Awaited(call):
                self._steps.awaited(call, self._eager.seconds_so_far())
            case SharedBatch():
                self._ranks.shared(event)
                self._steps.declared_samples += event.samples
            case Trained():
                self._ranks.trained(event)
            case events.Transfer(to_device=True):
                self._ranks.uploaded(event.shape)
                self._steps.on_event(event)
            case WeightMade(shape):
                self._eager.weight_made(shape)
            case Measured(entry):
                self._eager.add_finding(entry)
            case Paused(is_step):
                self._eager.paused(event)
                if is_step:
                    self._steps.end_step()
                    self._ranks.step_ended()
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

    def backward_began(self) -> None:
        """Note a backward pass that a lazy framework records. One graph may hold several."""
        self._differentiated()
        self._records_backward = True

    def _differentiated(self) -> None:
        self._ranks.has_differentiated = True
        self._steps.differentiated()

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
            entry = graphs.describe(artifact, about, instances, in_detail)
            self._differentiating.update([name] * entry["has_backward"])
            return entry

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
        if name in self._differentiating and not (about.is_lazy and self._records_backward):
            self._differentiated()
        if about.is_lazy:
            self._steps.launched(name)
