"""Seeds for random operators. A seed is an operand, so one lowering serves every draw."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from localneuron.graph import ops
from localneuron.graph.hashing import GOLDEN_RATIO, mix
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType


class Stream:
    """The seeds of one fragment, all derived from one parameter."""

    def __init__(self) -> None:
        self.parameter = ops.parameter(TensorType((), "ui32"))
        self.drawn = 0


class _State(threading.local):
    stream: Stream | None = None


_state = _State()


@contextmanager
def derived() -> Iterator[Stream]:
    outer, _state.stream = _state.stream, Stream()
    try:
        yield _state.stream
    finally:
        _state.stream = outer


def draw(generator: torch.Generator | None = None) -> Node:
    """A fresh ui32 scalar. The generator decides it, and a traced model keeps it for every call."""
    stream = _state.stream
    if stream is None:
        return ops.full((), int(torch.randint(2**32, (), generator=generator, device="cpu")), "ui32")
    stream.drawn += 1
    return mix(stream.parameter + stream.drawn * GOLDEN_RATIO % 2**32)
