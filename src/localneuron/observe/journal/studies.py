"""Choose which executions are compared with fp32, and journal the results."""

import math
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from localneuron import errors, events, settings
from localneuron.device.artifact import Artifact
from localneuron.device.executions import Execution, LossScaled, Merged, view_of
from localneuron.errors import LocalNeuronError
from localneuron.graph.ir import Graph
from localneuron.host import xla
from localneuron.observe.journal import graphs
from localneuron.observe.journal.detectors import (
    GraphQuota,
    NonFiniteDetector,
    StudiedExecution,
    StudiedGraph,
    TrainingDetector,
    is_certain_overflow,
)
from localneuron.observe.journal.entries import Entry, JournalWriter, Plan
from localneuron.observe.numerics import drift, nonfinite
from localneuron.observe.numerics.drift import Drift
from localneuron.observe.numerics.nonfinite import Worst, worst_in
from localneuron.observe.numerics.study import Study

_LONGEST_CAUSE = 2000

# A model's study outlives a journal, so that each test of a pytest run need not build it again.
_studies = weakref.WeakKeyDictionary[Artifact | Graph, Study]()


def _arguments_of(execution: Execution) -> list[xla.Buffer]:
    """The weights follow the inputs and the state."""
    inputs, weights = execution.inputs, execution.artifact.weights(execution.computation.separated)
    return [*inputs, *(xla.from_numpy(weights[i].array) for i in sorted(weights) if i >= len(inputs))]


def _finite(error: float) -> float | None:
    return error if error < math.inf else None


def _describe(seen: StudiedExecution, found: Drift) -> Entry:
    """An error of None is an overflow."""
    return {
        "kind": "drift",
        "graph": seen.subject.name,
        "execution": seen.number,
        "error": _finite(found.error),
        "layers": [{"source": source, "error": _finite(error)} for source, error in found.layers],
        "culprit": found.culprit,
        "cure": found.fix and found.fix._asdict(),
        "changes_integers": False,
    }


class Studies:
    def __init__(self, plan: Plan, book: Callable[[], JournalWriter]) -> None:
        self._limit, self._book = plan.drift_limit, book
        self._subjects = weakref.WeakKeyDictionary[Artifact | Graph, StudiedGraph]()
        self._for_drift = GraphQuota(32, 2)
        self._overflows, self._learning = NonFiniteDetector(book), TrainingDetector(book)

    def _is_wanted(self, artifact: Artifact) -> bool:
        return self._limit is not None and artifact.has_weight_data and not settings.DRY.get()

    def built(self, event: events.Built) -> None:
        artifact = event.artifact
        if not self._is_wanted(artifact):
            return
        study = Study.of_recording(event.program, artifact.compiled)
        subject = self._subjects[artifact] = StudiedGraph(graphs.id_of(artifact), study)
        if event.example:
            _studies[artifact] = study
            if not study.exchanged and (arrays := event.example()):
                with self._guarded(subject):
                    self._example(StudiedExecution(subject, 0, lambda: list(map(xla.from_numpy, arrays)), []))

    def hear(self, event: object) -> None:
        match event:
            case Execution(outputs=None):
                event.is_wanted = self._is_wanted(event.artifact)
            case Execution():
                self._executed(event)
            case LossScaled() if self._limit is not None:
                self._overflows.scales_loss = True
                self._book().add("loss scaled", lambda: {"kind": "loss scaled"})

    @contextmanager
    def _guarded(self, subject: StudiedGraph) -> Iterator[None]:
        """A study that fails is reported, and must not end the program, which does not need it."""
        try:
            with errors.witnessing():
                yield
        except Exception as error:
            subject.has_failed = True
            cause = error.cause or error.text if isinstance(error, LocalNeuronError) else repr(error)
            entry = {"kind": "unmeasured", "graph": subject.name, "cause": cause[:_LONGEST_CAUSE]}
            self._book().add(("unmeasured", subject.name), lambda: entry)

    def _subject_of(self, execution: Execution, merged: Merged | None) -> StudiedGraph:
        artifact, compiled = execution.artifact, execution.artifact.compiled
        owner = merged.graph if merged else artifact
        if owner not in self._subjects:
            if execution.recording:  # An equal graph may have been recorded from other lines before.
                study = Study.of_recording(execution.recording.program(), compiled)
            else:
                graph = merged.graph if merged else compiled.program.graph
                study = _studies[owner] = _studies.get(owner) or Study.of_neff(graph, compiled)
            self._subjects[owner] = StudiedGraph(graphs.id_of(artifact), study)
        return self._subjects[owner]

    def _executed(self, execution: Execution) -> None:
        merged = execution.merged()
        subject = self._subject_of(execution, merged)
        subject.executions += 1
        if subject.has_failed:
            return
        seen = StudiedExecution(
            subject,
            subject.executions,
            merged.arguments if merged else partial(_arguments_of, execution),
            list(map(view_of, merged.outputs if merged else execution.outputs or ())),
            exchanged=execution.exchanged,
            is_stochastic=execution.computation.stochastic,
        )
        if execution.recording:
            seen.tags_of = execution.recording.tags
        with self._guarded(subject):
            execution.has_overflowed = self._study(seen)
            if subject.executions == 1:
                self._note_tensors(seen, execution.artifact)

    def _note_tensors(self, seen: StudiedExecution, artifact: Artifact) -> None:
        """Their names, and their roles where no framework has told those."""
        name, book = seen.subject.name, self._book()
        if names := {position: tag.name for position, tag in seen.tags.inputs.items() if tag.name}:
            book.add(("names", name), lambda: graphs.describe_roles(artifact, names) | {"kind": "names"})
        elif seen.study.anatomy.backward and not seen.tags.inputs:
            book.add(("roles", name), lambda: graphs.describe_roles(artifact, seen.study.anatomy.roles()))

    def _example(self, seen: StudiedExecution) -> None:
        found = self._drift_of(seen)
        if found and (found.has_nan or found.error == math.inf):
            seen.outputs = seen.study.run(seen.study.device, seen.study.graph.outputs, seen.arguments)
        self._note_drift(seen, found, self._overflow_in(seen, _worst_of(seen), ()))

    def _study(self, seen: StudiedExecution) -> bool:
        """Whether an output overflows."""
        # Every rank runs the same layers, so only what went wrong is studied on the others.
        worst, is_first_rank = _worst_of(seen), settings.RANK.get() == 0
        if not worst and not is_first_rank:
            return False
        weights = self._learning.weights_in(seen) if worst or self._learning.wants(seen) else []
        trained = {weight.update.new for weight in weights}
        if worst:
            trained.update(index for index, tag in seen.tags.outputs.items() if tag.optimizer is not None)
        overflow = self._overflow_in(seen, worst, trained)
        if is_first_rank:
            self._learning.hear(seen, weights, max(worst.values(), default=0) <= Worst.MINUS_INFINITY)
        is_new = overflow is not None and overflow["execution"] == seen.number
        is_due = is_first_rank and (seen.is_due or is_new)
        self._note_drift(seen, self._drift_of(seen) if is_due else None, overflow)
        return overflow is not None

    def _overflow_in(
        self, seen: StudiedExecution, worst: dict[int, Worst], trained: Collection[int]
    ) -> Entry | None:
        entry = self._overflows.hear(seen, worst, trained) if worst else None
        return entry if entry and is_certain_overflow(entry) else None

    def _drift_of(self, seen: StudiedExecution) -> Drift | None:
        name, book = seen.subject.name, self._book()
        if self._limit is None or any(("drift", name, stage) in book for stage in ("found", "overflow")):
            return None
        if not self._for_drift.admits(seen.subject):
            book.add(("skipped", name), lambda: {"kind": "skipped", "graph": name, "what": "drift"})
            return None
        return drift.measure(seen.study, seen.arguments, self._limit)

    def _note_drift(self, seen: StudiedExecution, found: Drift | None, overflow: Entry | None) -> None:
        """An overflow breaks any budget of drift, wherever in the step it is."""
        if overflow and not (found and found.error == math.inf):
            found = Drift([*(found.layers if found else ()), (overflow["source"], math.inf)], math.inf)
            found = replace(found, culprit=len(found.layers) - 1)
        if not found:
            return
        entry = _describe(seen, found)
        if overflow:
            entry["cure"] = overflow["fix"]
        elif found.error == math.inf and nonfinite.changes_integers(seen.study, seen.arguments, seen.outputs):
            fix = drift.fix_for(seen.study, seen.arguments, self._limit or 0)
            entry |= {"cure": fix and fix._asdict(), "changes_integers": True}
        # A worse execution may follow a drift, but not an overflow.
        stage = seen.number if found.culprit is None else "overflow" if entry["error"] is None else "found"
        self._book().add(("drift", seen.subject.name, stage), lambda: entry)


def _worst_of(seen: StudiedExecution) -> dict[int, Worst]:
    """For each output that is not finite."""
    return {index: worst for index, worst in enumerate(map(worst_in, seen.outputs)) if worst}
