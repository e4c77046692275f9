"""Record a run of operators once, on placeholders, and add it to later graphs as a single node.

A step of a small model takes longer to record than to compute. Once its calls are inlined, a graph has the
same operators, with the same lines, as if each had been recorded.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from localneuron.errors import Source
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy import live, step
from localneuron.frontends.torch.lazy.cells import Cell, Number, ViewCell
from localneuron.frontends.torch.lazy.data import held_types
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node, reachable
from localneuron.graph.rewrite import attribute_to


def can_replay() -> bool:
    """Whether recording an operator would do nothing now but add it to the step."""
    if not live.state.is_tracking or step.mode.is_eager or held_types():  # Those round after each call.
        return False
    return not (
        torch.is_autocast_enabled("xla") or torch.is_autocast_enabled("cuda") or private.is_intercepted()
    )


@dataclass
class Rehearsal:
    counts: Counter[str] = field(default_factory=Counter)
    cells: list[Cell | ViewCell] = field(default_factory=list)  # Those that it left alive.


@contextmanager
def rehearsing() -> Iterator[Rehearsal]:
    """Record as a program does, but keep the block's tensors out of every step and count."""
    with live.lock:
        rehearsal, earlier = Rehearsal(), live.take()
        counts, operators = live.operator_counts.copy(), live.pending.operators
        try:
            yield rehearsal
        finally:
            rehearsal.cells, rehearsal.counts = live.take(), live.operator_counts - counts
            live.operator_counts -= rehearsal.counts
            live.pending.operators = operators
            for each in earlier:
                live.touch(each)


class Replay:
    """The operators from some placeholders to some outputs. Each use of a `Number` is one more operand."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node], counts: Counter[str]) -> None:
        positions, self._counts = {x: n for n, x in enumerate(inputs)}, counts
        new: dict[Node, Node] = {}
        # A step numbers its inputs in the order of their first use, which also gives a view its line.
        uses: dict[Node, tuple[int, Source | None]] = {}
        numbers = iter(range(len(inputs), 2**31))

        def operand(x: Node, source: Source | None) -> Node:
            if isinstance(x, Number) or x not in new:
                new[x] = ops.parameter(x.type)
                uses[new[x]] = next(numbers) if isinstance(x, Number) else positions[x], source
            return new[x]

        for node in reachable(outputs):
            if node.op != "parameter":
                new[node] = node.clone([operand(x, node.source) for x in node.operands])
        distinct = {x: n for n, x in enumerate(dict.fromkeys(outputs))}
        results, self._picks = [operand(x, None) for x in distinct], [distinct[x] for x in outputs]
        self._graph, self._total = Graph(uses, results), counts.total()
        self._positions = [position for position, _ in uses.values()]
        self._sources = [source for _, source in uses.values()]
        self._source = next((node.source for node in reversed(self._graph.nodes) if node.source), None)
        attribute_to(self._source, results)
        self._types = tuple(x.type for x in distinct)

    def __call__(self, operands: Sequence[Node]) -> list[Node]:
        operands = [operands[position] for position in self._positions]
        for operand, source in zip(operands, self._sources, strict=True):
            if operand.source is None and operand.op != "parameter":
                attribute_to(source, [operand])
        counts = live.operator_counts
        for name, count in self._counts.items():
            counts[name] += count
        step.count_operators(self._total)
        call = Node("call", operands, self._types, {}, (self._graph,))
        # The call has no line, which would replace those of its operators. Its results shield it from one.
        for result in (results := call.results()):
            result.source = self._source
        return [results[n] for n in self._picks]
