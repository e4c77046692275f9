"""The events through which the numerics checks see an execution's inputs and outputs."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from localneuron import events
from localneuron.compiler.program import Program, Role
from localneuron.device.artifact import Artifact
from localneuron.graph.ir import Graph, Node
from localneuron.graph.types import ELEMENT_TYPES, TensorType
from localneuron.host import xla
from localneuron.host.checks import Check, Finding
from localneuron.host.segments import Exchange

WEIGHT, GRADIENT, OPTIMIZER_STATE, BATCH = "weight", "gradient", "optimizer state", "batch"
ACTIVATION = "activation"  # An output that only the backward pass reads, and so no result of the program.


class Rate(NamedTuple):
    """The learning rate of one optimizer step."""

    value: float
    peak: float  # What a scheduler's warm-up leads to, or else `value`.
    is_rising: bool  # Since the step before, towards no known peak.


class Tag(NamedTuple):
    """A tensor's role in the program."""

    role: str
    name: str = ""  # Of the parameter that it is, or belongs to.
    optimizer: int | None = None  # The one that updates this weight.
    rate: Rate | None = None

    def __str__(self) -> str:
        if self.role == WEIGHT:
            return f"the weight {self.name!r}" if self.name else "a weight"
        if self.name:
            return f"the {self.role} of {self.name!r}"
        return "a gradient" if self.role == GRADIENT else f"the {self.role}"


class Tags(NamedTuple):
    inputs: Mapping[int, Tag]
    outputs: Mapping[int, Tag]

    @property
    def roles(self) -> dict[int, str]:
        return {position: tag.role for position, tag in self.inputs.items()}


class Recording(NamedTuple):
    """What a lazy framework knows about the graph that it is about to execute."""

    program: Callable[[], Program]  # Before the compiler's passes.
    tags: Callable[[], Tags]
    roles: Mapping[int, str]


recording = ContextVar[Recording | None]("recording", default=None)


class Merged(NamedTuple):
    """An execution on several cores of one process, as the one graph that the host computes."""

    graph: Graph
    arguments: Callable[[], list[xla.Buffer]]
    outputs: list[xla.Buffer]  # The first so many of the graph's.


class LossScaled(NamedTuple):
    """Says that a loss scaler is in use, so infinite gradients are expected and their steps skipped."""


def view_of(buffer: xla.Buffer) -> np.ndarray:
    """View a buffer without copying it, and without keeping XLA from updating it later."""
    return xla.memory_of(buffer, TensorType(buffer.shape, ELEMENT_TYPES[buffer.dtype]))


@dataclass(eq=False)
class Execution:
    """The event for an execution. It is sent beforehand, and again with `outputs` if it `is_wanted`."""

    artifact: Artifact
    computation: Any
    inputs: list[xla.Buffer]
    recording: Recording | None
    is_wanted: bool = False
    outputs: list[xla.Buffer] | None = None
    exchanged: list[np.ndarray] = field(default_factory=list)  # The results of its collectives.
    has_overflowed: bool = False  # A study has said where, so the runtime need not search.

    def merged(self) -> Merged | None:
        merge = getattr(self.computation, "merged", None)
        return merge and merge(self.inputs, self.outputs)


class _Tap:
    """Records the results of collectives, since one rank cannot run them again by itself."""

    def __init__(self, exchange: Exchange, kept: list[np.ndarray]) -> None:
        self._exchange, self._kept = exchange, kept

    def begin(self, count: int) -> None:
        self._exchange.begin(count)

    def perform(self, node: Node, arrays: list[np.ndarray]) -> list[np.ndarray]:
        results = self._exchange.perform(node, arrays)
        self._kept += map(np.array, results)
        return results


def run_observed(
    bus: events.EventBus,
    artifact: Artifact,
    computation: Any,
    inputs: list[xla.Buffer],
    seed: list[xla.Buffer],
    exchange: Exchange | None,
) -> tuple[list[xla.Buffer], Sequence[Check]]:
    """Call `computation.run`, and send the events that observers want."""
    known = recording.get()
    bus.record(events.Launch(artifact, inputs, computation.separated, known and known.roles))
    bus.record(execution := Execution(artifact, computation, inputs, known))
    if not execution.is_wanted:
        return computation.run(inputs + seed, exchange)
    # The execution overwrites these, and only its outputs tell whether it must be run again.
    program = artifact.compiled.program
    overwritten = {
        *program.aliases.values(),
        *range(len(program.indices(Role.INPUT, Role.STATE)), len(inputs)),
    }
    if program.aliases and hasattr(computation, "host") and (spared := computation.host.hand_over(inputs)):
        execution.inputs = inputs = spared
    else:
        execution.inputs = [
            xla.owned_copy(view_of(x)) if i in overwritten else x for i, x in enumerate(inputs)
        ]
    execution.outputs, fired = computation.run(
        inputs + seed, exchange and _Tap(exchange, execution.exchanged)
    )
    bus.record(execution)
    if execution.has_overflowed:
        fired = [check for check in fired if check.finding is not Finding.OUTPUT_NOT_FINITE]
    return execution.outputs, fired
