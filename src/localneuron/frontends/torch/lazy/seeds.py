"""Seeds for random operators. A seed is an operand, so one lowering serves every draw."""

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
    """The seeds of one fragment, all derived from one parameter."""

    def __init__(self) -> None:
        self.parameter = ops.parameter(TensorType((), "ui32"))
        self.drawn = 0


class _State(threading.local):
    stream: Stream | None = None


_state = _State()

# The device's own generator is one integer, which the CPU's neither sets nor follows.
_device_state = 101


def get_rng_state() -> int:
    return _device_state


def set_rng_state(state: int) -> None:
    global _device_state
    _device_state = operator.index(state) % 2**64


def _next_device_seed() -> int:
    """A step of a linear congruential generator with Knuth's constants, whose high bits are the good ones."""
    set_rng_state(_device_state * 6364136223846793005 + 1442695040888963407)
    return _device_state >> 32


@contextmanager
def derived() -> Iterator[Stream]:
    outer, _state.stream = _state.stream, Stream()
    try:
        yield _state.stream
    finally:
        _state.stream = outer


def draw(generator: torch.Generator | None = None) -> Node:
    """A fresh ui32 scalar. A traced model keeps it for every call, and a training graph takes it as input."""
    stream = _state.stream
    if stream is None:
        if live.state.is_tracking and generator is None:
            return Number(_next_device_seed(), "ui32")
        seed = int(torch.randint(2**32, (), generator=generator, device="cpu"))
        return Number(seed, "ui32") if live.state.is_tracking else ops.full((), seed, "ui32")
    stream.drawn += 1
    return mix(stream.parameter + stream.drawn * GOLDEN_RATIO % 2**32)
