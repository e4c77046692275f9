"""Choose which executions are compared with fp32, and journal the results."""

import math
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from localneuron import errors, events, settings
from localneuron.device.artifact import Artifact
from localneuron.device.executions import ACTIVATION, Execution, LossScaled, Merged, view_of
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
from localneuron.observe.numerics.nonfinite import NonFinite, worst_in
from localneuron.observe.numerics.study import Study

_LONGEST_CAUSE = 2000
# A training step with more operations takes seconds to run again, so fewer of its executions are measured.
_MOST_FLOPS_OF_A_QUICK_STEP = 10**11
_DUE_SLOW_STEPS = frozenset(16**power for power in range(8))

# A model's study outlives a journal, so that each test of a pytest run need not build it again.
_studies = weakref.WeakKeyDictionary[Artifact | Graph, Study]()


def _arguments_of(execution: Execution) -> list[xla.Buffer]:
    """List an execution's arguments: the inputs and the state, and then the weights."""
    inputs, weights = execution.inputs, execution.artifact.weights(execution.computation.separated)
    return [*inputs, *(xla.from_numpy(weights[i].array) for i in sorted(weights) if i >= len(inputs))]


def _finite(error: float) -> float | None:
    return error if error < math.inf else None


def _describe(run: StudiedExecution, found: Drift) -> Entry:
    """Make a drift entry, in which an error of None stands for an overflow."""
    return {
        "kind": "drift",
        "graph": run.studied.name,
        "execution": run.number,
        "error": _finite(found.error),
        "layers": [{"source": source, "error": _finite(error)} for source, error in found.layers],
        "gradient_error": found.gradient_error,
        "culprit": found.culprit,
        "fix": found.fix and found.fix._asdict(),
        "changes_integers": False,
    }


class Studies:
    def __init__(self, plan: Plan, journal: Callable[[], JournalWriter]) -> None:
        self._limit, self._journal = plan.drift_limit, journal
        self._studied = weakref.WeakKeyDictionary[Artifact | Graph, StudiedGraph]()
        self._drift_quota = GraphQuota(32, 2)
        self._differentiated: set[Hashable] = set()  # The `training_lines` whose first step has been.
        self._nonfinite, self._training = NonFiniteDetector(journal), TrainingDetector(journal)

    def _is_wanted(self, artifact: Artifact) -> bool:
        return self._limit is not None and artifact.has_weight_data and not settings.DRY.get()

    def built(self, event: events.Built) -> None:
        artifact = event.artifact
        if not self._is_wanted(artifact):
            return
        study = Study.of_recording(event.program, artifact.compiled)
        studied = self._studied[artifact] = StudiedGraph(
            graphs.id_of(artifact), study, artifact.compiled.schedule.flops
        )
        if event.example:
            _studies[artifact] = study
            if not study.exchanged and (arrays := event.example()):
                with self._guarded(studied):
                    self._example(StudiedExecution(studied, 0, lambda: list(map(xla.from_numpy, arrays)), []))

    def on_event(self, event: object) -> None:
        match event:
            case Execution(outputs=None):
                event.is_wanted = self._is_wanted(event.artifact)
            case Execution():
                self._executed(event)
            case LossScaled() if self._limit is not None:
                self._nonfinite.scales_loss = True
                self._journal().add("loss scaled", lambda: {"kind": "loss scaled"})

    @contextmanager
    def _guarded(self, studied: StudiedGraph) -> Iterator[None]:
        """Journal a study's failure and swallow it, since it must not end the user's program."""
        try:
            with errors.witnessing():
                yield
        except Exception as error:
            studied.has_failed = True
            cause = error.cause or error.text if isinstance(error, LocalNeuronError) else repr(error)
            entry = {"kind": "unmeasured", "graph": studied.name, "cause": cause[:_LONGEST_CAUSE]}
            self._journal().add(("unmeasured", studied.name), lambda: entry)

    def _studied_graph(self, execution: Execution, merged: Merged | None) -> StudiedGraph:
        artifact, compiled = execution.artifact, execution.artifact.compiled
        owner = merged.graph if merged else artifact
        if owner not in self._studied:
            if execution.recording:  # An equal graph may have been recorded from other lines before.
                study = Study.of_recording(execution.recording.program(), compiled)
            else:
                graph = merged.graph if merged else compiled.program.graph
                study = _studies[owner] = _studies.get(owner) or Study.of_neff(graph, compiled)
            self._studied[owner] = StudiedGraph(graphs.id_of(artifact), study, compiled.schedule.flops)
        return self._studied[owner]

    def _executed(self, execution: Execution) -> None:
        merged = execution.merged()
        studied = self._studied_graph(execution, merged)
        studied.executions += 1
        if studied.has_failed:
            return
        run = StudiedExecution(
            studied,
            studied.executions,
            merged.arguments if merged else partial(_arguments_of, execution),
            list(map(view_of, merged.outputs if merged else execution.outputs or ())),
            exchanged=execution.exchanged,
            is_stochastic=execution.computation.stochastic,
        )
        if execution.recording:
            run.tags_of = execution.recording.tags
        with self._guarded(studied):
            execution.has_overflowed = self._study(run)
            if studied.executions == 1:
                self._note_tensors(run, execution.artifact)

    def _note_tensors(self, run: StudiedExecution, artifact: Artifact) -> None:
        """Journal the inputs' names, and their roles where no framework has given those."""
        name, journal = run.studied.name, self._journal()
        if names := {position: tag.name for position, tag in run.tags.inputs.items() if tag.name}:
            journal.add(("names", name), lambda: graphs.describe_roles(artifact, names) | {"kind": "names"})
        elif run.study.structure.backward and not run.tags.inputs:
            journal.add(("roles", name), lambda: graphs.describe_roles(artifact, run.study.structure.roles()))

    def _example(self, run: StudiedExecution) -> None:
        found = self._drift_of(run)
        if found and (found.has_nan or found.error == math.inf):
            run.outputs = run.study.run(run.study.device, run.study.graph.outputs, run.arguments)
        self._note_drift(run, found, self._overflow_in(run, _worst_of(run), ()))

    def _study(self, run: StudiedExecution) -> bool:
        """Run the studies that are due on an execution, and return whether an output overflows."""
        # Every rank runs the same layers, so only what went wrong is studied on the others.
        worst, is_first_rank = _worst_of(run), settings.RANK.get() == 0
        if not worst and not is_first_rank:
            return False
        weights = self._training.weights_in(run) if worst or self._training.wants(run) else []
        trained = {weight.update.new for weight in weights}
        if worst:
            trained.update(index for index, tag in run.tags.outputs.items() if tag.optimizer is not None)
        overflow = self._overflow_in(run, worst, trained)
        if is_first_rank:
            self._training.on_event(run, weights, max(worst.values(), default=0) <= NonFinite.MINUS_INFINITY)
        is_new = overflow is not None and overflow["execution"] == run.number
        is_due, is_first_step = run.is_due, False
        if lines := run.studied.training_lines:
            is_first_step = lines not in self._differentiated
            self._differentiated.add(lines)
            if run.studied.flops > _MOST_FLOPS_OF_A_QUICK_STEP:
                is_due = run.number in _DUE_SLOW_STEPS
        found = self._drift_of(run, is_first_step) if is_first_rank and (is_due or is_new) else None
        self._note_drift(run, found, overflow)
        return overflow is not None

    def _overflow_in(
        self, run: StudiedExecution, worst: dict[int, NonFinite], trained: Collection[int]
    ) -> Entry | None:
        entry = self._nonfinite.on_event(run, worst, trained) if worst else None
        return entry if entry and is_certain_overflow(entry) else None

    def _drift_of(self, run: StudiedExecution, with_gradients: bool = False) -> Drift | None:
        name, journal = run.studied.name, self._journal()
        if self._limit is None or any(("drift", name, stage) in journal for stage in ("found", "overflow")):
            return None
        if not self._drift_quota.allows(run.studied):
            journal.add(("skipped", name), lambda: {"kind": "skipped", "graph": name, "what": "drift"})
            return None
        return drift.measure(run.study, run.arguments, self._limit, _activations(run), with_gradients)

    def _note_drift(self, run: StudiedExecution, found: Drift | None, overflow: Entry | None) -> None:
        """Journal the drift. An overflow anywhere in the step counts as infinite drift."""
        if overflow and not (found and found.error == math.inf):
            found = Drift([*(found.layers if found else ()), (overflow["source"], math.inf)], math.inf)
            found = replace(found, culprit=len(found.layers) - 1)
        if not found:
            return
        entry = _describe(run, found)
        if overflow:
            entry["fix"] = overflow["fix"]
        elif found.error == math.inf and nonfinite.changes_integers(run.study, run.arguments, run.outputs):
            fix = drift.fix_for(run.study, run.arguments, self._limit or 0)
            entry |= {"fix": fix and fix._asdict(), "changes_integers": True}
        # A worse execution may follow a drift, but not an overflow.
        stage = run.number if found.culprit is None else "overflow" if entry["error"] is None else "found"
        self._journal().add(("drift", run.studied.name, stage), lambda: entry)


def _activations(run: StudiedExecution) -> set[int]:
    return {index for index, tag in run.tags.outputs.items() if tag.role == ACTIVATION}


def _worst_of(run: StudiedExecution) -> dict[int, NonFinite]:
    """Classify each output that is not finite, by its position."""
    found = {index: worst for index, worst in enumerate(map(worst_in, run.outputs)) if worst}
    return {index: found[index] for index in sorted(found.keys() - _activations(run))} if found else found
