"""Tell from a step's inputs that it cannot fail, so that nothing need wait for it to end."""

from collections.abc import Sequence

from localneuron.graph import ops
from localneuron.graph.ir import Graph, reachable
from localneuron.host import checks, xla
from localneuron.host.program import HostProgram

_MOST_SHARE = 1 / 20  # Of the elements that the graph computes, that may be computed twice.


class Foresight:
    """Once launched, a step fails only on an index. Most indices are inputs, such as token ids and labels."""

    def __init__(self, graph: Graph) -> None:
        search, self._program = checks.bounds_search(graph), None
        needed = set(reachable(search.graph.outputs))
        self._positions = [position for position, x in enumerate(graph.inputs) if x in needed]
        is_cheap = _elements(search.graph) <= _MOST_SHARE * _elements(graph) and not any(
            node.op in ops.MATRIX or node.op == "while" for node in needed
        )
        # Kernels and collectives have errors of their own.
        self._is_possible = is_cheap and not any(map(ops.is_cut, graph.nodes))
        if self._is_possible and search.checks:
            short = Graph([graph.inputs[position] for position in self._positions], search.graph.outputs)
            self._program = HostProgram(search._replace(graph=short), [], aliases={})

    def is_safe(self, inputs: Sequence[xla.Buffer]) -> bool:
        if self._program is None:
            return self._is_possible
        return not self._program.run([inputs[position] for position in self._positions])[1]


def _elements(graph: Graph) -> int:
    return sum(type.size for node in graph.nodes for type in node.result_types)
