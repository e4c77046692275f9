"""The events that tell the journal how a job's ranks work together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from localneuron.errors import Source

SEND, RECEIVE = "send", "recv"


class Joined(NamedTuple):
    """This process is a rank of a job."""

    rank: int
    size: int


class Posted(NamedTuple):
    """An eager collective, send or receive has been launched. A graph's are read from the graph."""

    operator: str  # As a graph names it, or `SEND` or `RECEIVE`.
    channel: str  # The calls of one channel pair up in order.
    ranks: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    is_float: bool
    is_context_parallel: bool = False


class Awaited(NamedTuple):
    """The rank waits until its peers have posted a call too."""

    call: Posted


class SharedBatch(NamedTuple):
    """A library says that these ranks work on one batch, and may say how many samples this step's has."""

    ranks: tuple[int, ...]
    samples: int = 0


class Trained(NamedTuple):
    """An optimizer of one rank is about to take a step."""

    optimizer: int
    source: Source | None
    description: dict[str, Any] | None  # Of the optimizer and its weights, at its first step.
    fingerprints: Sequence[str | None] | None  # Of the weights, at some steps.
