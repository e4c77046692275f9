"""Seeds for random operators. A seed is an operand, so one fragment serves every call."""

import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from localneuron.frontends.torch.lazy import live
from localneuron.frontends.torch.lazy.cells import Number
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.ops import GOLDEN_RATIO, mix
from localneuron.graph.types import TensorType


class Stream:
    """The seeds of one fragment, which are all derived from one graph input."""

    def __init__(self) -> None:
        self.parameter = ops.parameter(TensorType((), "ui32"))
        self.drawn = 0


class _State(threading.local):
    stream: Stream | None = None


_state = _State()


class _DeviceGenerator:
    """The device's random generator. `torch.manual_seed` does not set it, and it outlives a simulation."""

    def __init__(self) -> None:
        self._state = 101

    def get_state(self) -> int:
        return self._state

    def set_state(self, state: int) -> None:
        self._state = operator.index(state) % 2**64

    def next_seed(self) -> int:
        """Advance a linear congruential generator with Knuth's constants. Its high bits are the good ones."""
        self.set_state(self._state * 6364136223846793005 + 1442695040888963407)
        return self._state >> 32


_generator = _DeviceGenerator()
get_rng_state, set_rng_state = _generator.get_state, _generator.set_state


@contextmanager
def derived() -> Iterator[Stream]:
    outer, _state.stream = _state.stream, Stream()
    try:
        yield _state.stream
    finally:
        _state.stream = outer


def draw(generator: torch.Generator | None = None) -> Node:
    """Return a new ui32 seed. It is a constant in a trace, and an input of the graph in training."""
    stream = _state.stream
    if stream is None:
        if live.state.is_tracking and generator is None:
            return Number(_generator.next_seed(), "ui32")
        seed = int(torch.randint(2**32, (), generator=generator, device="cpu"))
        return Number(seed, "ui32") if live.state.is_tracking else ops.full((), seed, "ui32")
    stream.drawn += 1
    return mix(stream.parameter + stream.drawn * GOLDEN_RATIO % 2**32)
