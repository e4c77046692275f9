"""Choose which executions are compared with fp32, and journal the results."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator

from localneuron import errors, events, settings
from localneuron.errors import LocalNeuronError
from localneuron.runtime.artifact import Artifact
from localneuron.runtime.host import xla
from localneuron.runtime.journal import graphs
from localneuron.runtime.journal.book import Book, Plan
from localneuron.runtime.numerics.drift import Study

_MOST_STUDIED = 32  # Graphs.
_MOST_STUDIED_ALIKE = 2  # Of those from the same lines, which differ only in their shapes.


# Studies outlive a journal, so that each test of a pytest run need not build them again.
_studies: weakref.WeakKeyDictionary[Artifact, Study] = weakref.WeakKeyDictionary()


class Studies:
    def __init__(self, plan: Plan, book: Callable[[], Book]) -> None:
        self._plan, self._book = plan, book
        self._studied: Counter[Hashable] = Counter()
        self._executions: weakref.WeakKeyDictionary[Artifact, Iterator[int] | None]
        self._executions = weakref.WeakKeyDictionary()

    def built(self, event: events.Built) -> None:
        artifact = event.artifact
        self._executions[artifact] = itertools.count(1) if self._admits(artifact) else None
        if self._executions[artifact]:
            study = _studies[artifact] = Study(artifact.compiled, event.program)
            if arrays := event.example and event.example():
                self._measure(artifact, study, 0, lambda: list(map(xla.from_numpy, arrays)))

    def loaded(self, artifact: Artifact) -> None:
        """Nothing to do: a graph is taken up when this journal first sees it run."""

    def launched(self, event: events.Launch) -> None:
        artifact = event.artifact
        if artifact not in self._executions:
            self._executions[artifact] = itertools.count(1) if self._admits(artifact) else None
        # Values change as a job goes on, so executions 1, 2, 4, 8 and so on are looked at.
        if (executions := self._executions[artifact]) and (execution := next(executions)).bit_count() == 1:
            study = _studies[artifact] = _studies.get(artifact) or Study(artifact.compiled, None)
            self._measure(artifact, study, execution, lambda: graphs.arguments_of(event, study.parameters))

    def _admits(self, artifact: Artifact) -> bool:
        # Every rank runs the same layers.
        is_wanted = self._plan.drift_limit is not None and settings.RANK.get() == 0
        is_wanted = is_wanted and (artifact.ranks == 1 or settings.WORLD_SIZE.get() > 1)
        if not is_wanted or not artifact.has_weight_data or self._studied.total() >= _MOST_STUDIED:
            return False
        compiled = artifact.compiled
        kind = compiled.flags, frozenset(node.source for node in compiled.program.graph.nodes)
        if self._studied[kind] >= _MOST_STUDIED_ALIKE:
            return False
        self._studied[kind] += 1
        return True

    def _measure(
        self, artifact: Artifact, study: Study, execution: int, arguments: Callable[[], list[xla.Buffer]]
    ) -> None:
        name, book = graphs.id_of(artifact), self._book()
        if self._plan.drift_limit is None or ("drift", name, "found") in book:
            return
        try:
            with errors.witnessing():
                drift = study.measure(arguments(), self._plan.drift_limit)
        except LocalNeuronError as error:
            self._executions[artifact] = None
            entry = {"kind": "unmeasured", "graph": name, "cause": error.cause or error.text}
            return book.add(("unmeasured", name), lambda: entry)
        if drift:
            key = "drift", name, execution if drift.culprit is None else "found"
            book.add(key, lambda: graphs.describe_drift(name, drift, execution))
