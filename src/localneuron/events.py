"""What happens on the simulated device, as typed events. Metrics and tools only read these."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from localneuron.errors import Source


class Compile(NamedTuple):
    """A graph that is new to the process was compiled, fetched from the persistent cache, or extracted."""

    name: str
    host_seconds: float
    reason: str  # How it differs from an earlier graph, if it resembles one.


class Reuse(NamedTuple):
    """A graph that the process had compiled already came up again."""

    name: str


class CacheLookup(NamedTuple):
    """The persistent cache was asked for a NEFF. After a miss, the compiler runs."""

    key: str
    is_hit: bool
    reason: str  # Of a miss.


class HostBuild(NamedTuple):
    """XLA built machine code for the host. This has no counterpart on the device."""

    host_seconds: float


class Execute(NamedTuple):
    name: str
    operators: int
    host_seconds: float
    predicted_seconds: float


class Transfer(NamedTuple):
    to_device: bool
    nbytes: int
    host_seconds: float
    shape: tuple[int, ...] = ()


class Collective(NamedTuple):
    operator: str
    nbytes: int  # That this rank brought, as the host holds them.
    ranks: tuple[int, ...]
    host_seconds: float  # With the wait for the other ranks.


SCALAR_READ = "aten::_local_scalar_dense"  # torch-xla counts `item` as a fallback. `Sync` is its finding.


class Fallback(NamedTuple):
    """The framework ran an operator on the CPU, which cut the graph."""

    operator: str
    source: Source | None


class Step(NamedTuple):
    """The program marked a step, whether or not anything was pending."""


Event = Compile | Reuse | CacheLookup | HostBuild | Execute | Transfer | Collective | Fallback | Step

# The details. They cost something to make, so they are made only while there is an observer.


class Built(NamedTuple):
    """A framework has the NEFF of a graph that it recorded."""

    name: str
    artifact: Any
    program: Any  # As it was recorded.
    positions: Mapping[Source, int] | None = None  # Of the lines in a cached NEFF.
    example: Callable[[], list[Any]] | None = None  # A trace's: the value of each parameter, if all have one.
    roles: Mapping[int, str] | None = None  # As a `Launch` has them.


class Launch(NamedTuple):
    """A model is about to execute."""

    artifact: Any
    inputs: list[Any]
    separated: Mapping[int, Any]
    # By an input's position: "weight", "gradient", "optimizer state" or "batch".
    roles: Mapping[int, str] | None = None


class Recorded(NamedTuple):
    """An operator is being recorded at this line of a library's."""

    source: Source


class Sync(NamedTuple):
    """Python reads a value that is still pending, which executes a graph."""

    source: Source | None


class Refused(NamedTuple):
    operator: str
    lacks: str  # What the device does not have.
    fix: str
    source: Source | None


class Recompile(NamedTuple):
    graph: str
    earlier: str  # The graph that it resembles.
    change: str  # shape, constant, branch or growth.
    cause: str
    fix: str
    source: Source | None
    may_be_warm_up: bool  # It is no news if `earlier` was a first step, which ran once.


class Usage(NamedTuple):
    """Memory has been booked on a core."""

    core: int
    nbytes: int  # In all.


class Demand(NamedTuple):
    """A core was asked for more memory than it has."""

    nbytes: int  # In all.


Detail = Built | Launch | Recorded | Sync | Refused | Recompile | Usage | Demand

_listeners: list[Callable[[Event], None]] = []
observer: Callable[[Event | Detail], None] | None = None


def subscribe(listener: Callable[[Event], None]) -> None:
    """`listener` is called on the thread where each later event happens."""
    _listeners.append(listener)


def emit(event: Event) -> None:
    for listener in _listeners:
        listener(event)
    observe(event)


def observe(event: Event | Detail) -> None:
    if observer:
        observer(event)
