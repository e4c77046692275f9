"""A program, which the passes take and return: a graph, its weights, and the role of each parameter."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from localneuron.errors import Source
from localneuron.graph.ir import Graph
from localneuron.graph.types import TensorType


class Role(StrEnum):
    INPUT = "input"  # Passed on each call.
    WEIGHT = "weight"  # A constant of the NEFF.
    SEPARATED = "separated"  # A weight that the caller keeps, and may replace.
    STATE = "state"  # Kept between calls, and overwritten by an output.


class Parameter(NamedTuple):
    name: str  # The NEFF's own: input0, weight3.
    type: TensorType
    role: Role = Role.INPUT
    label: str = ""  # The user's: a checkpoint key.


class Outcome(StrEnum):
    REFUSED = "refused"
    MAY_REFUSE = "may-refuse"
    WARNS = "warns"


class Remark(NamedTuple):
    """What the compiler says about an operator. A NEFF keeps it, so that loading one says it again."""

    outcome: Outcome
    text: str
    cause: str
    fix: str
    source: Source | None


@dataclass(frozen=True)
class Program:
    graph: Graph
    parameters: tuple[Parameter, ...]
    # Data by parameter name. A weight may have none: it then counts for memory, but cannot run.
    weights: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Output index to the index of the parameter that it overwrites.
    aliases: Mapping[int, int] = field(default_factory=dict)
    remarks: tuple[Remark, ...] = ()

    @classmethod
    def of(cls, graph: Graph, aliases: Mapping[int, int] | None = None) -> "Program":
        """A program whose parameters are all plain inputs."""
        parameters = tuple(Parameter(f"input{i}", node.type) for i, node in enumerate(graph.inputs))
        return cls(graph, parameters, aliases=aliases or {})

    def with_graph(self, graph: Graph) -> "Program":
        return replace(self, graph=graph)

    def source_positions(self) -> dict[Source, int]:
        """Map each source line to the position of its first operator in the graph."""
        return {node.source: i for i, node in reversed(list(enumerate(self.graph.nodes))) if node.source}

    def unused_inputs(self) -> list[int]:
        """The positions of the inputs that the graph neither reads nor overwrites."""
        graph, overwritten = self.graph, set(self.aliases.values())
        unread = (i for i in self.indices(Role.INPUT) if not graph.users[graph.inputs[i]])
        return [i for i in unread if graph.inputs[i] not in graph.outputs and i not in overwritten]

    def indices(self, *roles: Role) -> list[int]:
        return [i for i, parameter in enumerate(self.parameters) if parameter.role in roles]
