"""What happens on the simulated device, as typed events. Metrics and tools only read these."""

from collections.abc import Callable
from typing import NamedTuple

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


class Collective(NamedTuple):
    operator: str
    nbytes: int  # That this rank brought, as the host holds them.
    ranks: tuple[int, ...]
    host_seconds: float  # With the wait for the other ranks.


class Fallback(NamedTuple):
    """The framework ran an operator on the CPU, which cut the graph."""

    operator: str
    source: Source | None


class Step(NamedTuple):
    """The program marked a step, whether or not anything was pending."""


Event = Compile | Reuse | CacheLookup | HostBuild | Execute | Transfer | Collective | Fallback | Step

_listeners: list[Callable[[Event], None]] = []


def subscribe(listener: Callable[[Event], None]) -> None:
    """`listener` is called on the thread where each later event happens."""
    _listeners.append(listener)


def emit(event: Event) -> None:
    for listener in _listeners:
        listener(event)
