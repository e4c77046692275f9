"""The work of an eager device, which launches each operator by itself, and the events that report it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from localneuron.device.counters import Cost
from localneuron.errors import Source

if TYPE_CHECKING:
    from localneuron.compiler.cost import Machine


@dataclass(frozen=True, eq=False)
class Work:
    """What one call of an operator costs, by prediction."""

    kind: Literal["execution", "fallback", "upload", "download", "graph", "kernel", "collective"]
    name: str  # Such as `aten::add.Tensor`.
    operands: str  # Such as `f32[8, 128], f32[128]`.
    cost: Cost  # Its `total_seconds` are what it adds to a queue of calls.
    nbytes: int = 0  # Moved between the host and the device.
    elsewhere: Callable[["Machine"], Cost] | None = None  # Its cost on another chip.

    def seconds_on(self, other: "Machine | None") -> float:
        return (self.elsewhere(other) if other and self.elsewhere else self.cost).total_seconds


@dataclass(eq=False)
class ModelCall:
    """One call of an outermost module."""

    model: Hashable
    name: str


class Operated(NamedTuple):
    """An operator is being launched."""

    work: Work
    machine: "Machine"
    source: Source | None
    call: ModelCall | None
    shape: tuple[int, ...]  # Of its first tensor.


class WeightMade(NamedTuple):
    """A module has been given a parameter, on any device."""

    shape: tuple[int, ...]


class Paused(NamedTuple):
    """An optimizer has taken a step, or else the program waits for the device."""

    is_step: bool


class Measured(NamedTuple):
    """A study of the numerics has a result, which is an entry of the journal."""

    entry: dict[str, Any]
