"""A graph that the numerics studies follow, and one execution of it."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from localneuron.device.executions import Tags, view_of
from localneuron.observe.numerics.study import Arguments, Study


@dataclass(eq=False)
class Subject:
    """What one journal knows of a graph."""

    name: str
    study: Study
    executions: int = 0
    has_failed: bool = False  # The host cannot run it again.
    admitted: dict["Allowance", bool] = field(default_factory=dict)


class Allowance:
    """Each graph that a study takes up is built again, so a process has only so many studied."""

    def __init__(self, most: int, most_alike: int) -> None:
        self._most, self._most_alike = most, most_alike
        self._taken: Counter[Hashable] = Counter()

    def admits(self, subject: Subject) -> bool:
        """Graphs are alike if they come from the same lines, and so differ only in their shapes."""
        if self not in subject.admitted:
            subject.admitted[self] = self._taken.total() < self._most and self._takes(subject.study)
        return subject.admitted[self]

    def _takes(self, study: Study) -> bool:
        kind = study.device, frozenset(node.source for node in study.graph.nodes)
        if has_room := self._taken[kind] < self._most_alike:
            self._taken[kind] += 1
        return has_room


@dataclass
class Observed:
    """One execution. Number 0 is a trace's example."""

    subject: Subject
    number: int
    inputs: Callable[[], Arguments]
    outputs: list[np.ndarray]
    tags_of: Callable[[], Tags] = lambda: Tags({}, {})
    exchanged: list[np.ndarray] = field(default_factory=list)
    is_stochastic: bool = False

    @property
    def study(self) -> Study:
        return self.subject.study

    @property
    def is_due(self) -> bool:
        """Values change as a job goes on, so executions 1, 2, 4, 8 and so on are measured."""
        return self.number.bit_count() == 1

    @cached_property
    def arguments(self) -> Arguments:
        return self.inputs()[: self.study.parameters] + self.study.replayed(self.exchanged)

    @cached_property
    def tags(self) -> Tags:
        return self.tags_of()

    def input(self, position: int) -> np.ndarray:
        return view_of(self.arguments[position])
