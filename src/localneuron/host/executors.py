"""How a simulation runs its graphs: computing their values, or giving zeros of the right shapes."""

import mmap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from localneuron import overlay
from localneuron.graph.ir import Graph
from localneuron.graph.types import NUMPY_TYPES, TensorType
from localneuron.host import xla
from localneuron.host.checks import Check
from localneuron.host.program import HostProgram, Weight


def _zeros(type: TensorType) -> xla.Buffer:
    """Return a buffer of zeros. Its pages take no memory until they are touched."""
    pages = mmap.mmap(-1, max(type.nbytes, 1), flags=mmap.MAP_PRIVATE)
    return xla.from_numpy(np.frombuffer(pages, NUMPY_TYPES[type.dtype], type.size).reshape(type.shape))


class _ZeroProgram(HostProgram):
    def __init__(self, graph: Graph, is_shareable: bool) -> None:
        self.stochastic = False
        self._types = [node.type for node in graph.outputs]
        self._shared = {type: _zeros(type) for type in set(self._types)} if is_shareable else {}

    def run(
        self, arguments: list[xla.Buffer], exchange: Any = None
    ) -> tuple[list[xla.Buffer], Sequence[Check]]:
        overlay.note_zeros()
        return [self._shared[type] if self._shared else _zeros(type) for type in self._types], ()


class Executor:
    """Computes values on this CPU."""

    computes_values = True

    def program(
        self, graph: Graph, build: Callable[[], HostProgram], is_shareable: bool = False
    ) -> HostProgram:
        """Return the program for `graph`. `is_shareable` promises that nobody writes to its outputs."""
        return build()

    def prepare(self, program: HostProgram, weights: Callable[[], Mapping[int, Weight]]) -> list[xla.Buffer]:
        """Return the arguments that follow the inputs in each call of `program`."""
        return program.prepare(weights())


class ShapesOnlyExecutor(Executor):
    """Gives zeros of the right shapes, for `check --dry`. It builds nothing and needs no weights."""

    computes_values = False

    def program(
        self, graph: Graph, build: Callable[[], HostProgram], is_shareable: bool = False
    ) -> HostProgram:
        return _ZeroProgram(graph, is_shareable)

    def prepare(self, program: HostProgram, weights: Callable[[], Mapping[int, Weight]]) -> list[xla.Buffer]:
        return []
