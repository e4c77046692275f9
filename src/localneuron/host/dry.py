"""What stands in for a host program under `localneuron check --dry`: it builds nothing, and gives zeros."""

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from localneuron import overlay
from localneuron.graph.ir import Graph
from localneuron.graph.types import NUMPY_TYPES, TensorType
from localneuron.host import xla
from localneuron.host.checks import Check
from localneuron.host.program import HostProgram


def _zeros(type: TensorType) -> xla.Buffer:
    """Pages that nobody touches take no memory."""
    pages = mmap.mmap(-1, max(type.nbytes, 1), flags=mmap.MAP_PRIVATE)
    return xla.from_numpy(np.frombuffer(pages, NUMPY_TYPES[type.dtype], type.size).reshape(type.shape))


class DryProgram(HostProgram):
    def __init__(self, graph: Graph, is_shareable: bool) -> None:
        """If `is_shareable`, nobody writes to the results, so every run gives the same ones."""
        self.stochastic = False
        self._types = [node.type for node in graph.outputs]
        self._shared = {type: _zeros(type) for type in set(self._types)} if is_shareable else {}

    def prepare(self, weights: Any) -> list[xla.Buffer]:
        return []

    def run(
        self, arguments: list[xla.Buffer], exchange: Any = None
    ) -> tuple[list[xla.Buffer], Sequence[Check]]:
        overlay.note_zeros()
        return [self._shared[type] if self._shared else _zeros(type) for type in self._types], ()
