"""Cut a graph at its collectives: XLA builds what lies between them, and the runtime does the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from localneuron.errors import NotBuiltError
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node, reachable
from localneuron.runtime.host import xla
from localneuron.runtime.host.fences import fence

OVERWRITING = frozenset({"all_reduce", "collective_broadcast", "reduce_scatter"})
_VIEWS = frozenset({"broadcast_in_dim", "reshape", "transpose"})


class Exchange(Protocol):
    """Serves one execution."""

    def begin(self, count: int) -> None:
        """So many collectives follow."""

    def perform(self, node: Node, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """A collective that is in `OVERWRITING` may use the memory of `arrays` as it likes."""


@dataclass
class _Step:
    inputs: list[Node]
    outputs: list[Node]
    collective: Node | None = None
    aliases: dict[int, int] = field(default_factory=dict)
    executable: xla.Executable | None = None
    spent: set[Node] = field(default_factory=set)  # The inputs that no later step needs.


def _levels(graph: Graph) -> dict[Node, int]:
    """The segment that computes each node, or for a collective, the segment that it follows.

    Collectives share a cut unless one needs another's result. Other nodes stay where the program put them,
    if they can: moved earlier, an optimizer's first operators would each leave a copy of the model behind.
    """
    needs = dict.fromkeys(graph.inputs, 0)
    levels, cut = dict[Node, int](), -1
    for node in graph.nodes:
        needs[node] = max((needs[x] for x in node.operands), default=0)
        levels[node] = cut + 1
        if node.op in ops.COLLECTIVES:
            levels[node] = cut = max(cut, needs[node])
            needs[node] = cut + 1
    for node in reversed(graph.nodes):
        if node.op not in ops.COLLECTIVES:
            levels[node] = min([levels[node], *(levels[user] for user in graph.users[node])])
    return {node: levels[node.producer] for node in graph.nodes}


def _repeated(graph: Graph) -> set[Node]:
    """The values that each segment computes for itself, since storing them would cost more."""
    constant: set[Node] = set()
    for node in graph.nodes:
        if node.op not in ops.COLLECTIVES and node.op != "rng" and constant.issuperset(node.operands):
            constant.add(node)
    return constant | {node for node in graph.nodes if node.op in _VIEWS}


def _plan(graph: Graph) -> list[_Step]:
    levels, repeated = _levels(graph), _repeated(graph)
    collectives = [node for node in graph.nodes if node.op in ops.COLLECTIVES]
    last = levels[collectives[-1]] + 1
    given = {*graph.inputs, *(node for node in graph.nodes if node.producer.op in ops.COLLECTIVES)}
    wanted: list[dict[Node, None]] = [{} for _ in range(last + 1)]

    def want(nodes: Sequence[Node], level: int) -> None:
        for node in nodes:
            if node not in given:
                wanted[level if node in repeated else levels[node]][node] = None

    def is_stored(node: Node, level: int) -> bool:
        return node in given or (node not in repeated and levels[node] < level)

    want(graph.outputs, last)
    steps = []
    for level in range(last, -1, -1):
        while collectives and levels[collectives[-1]] == level:
            node = collectives.pop()
            steps.append(_Step(list(node.operands), graph.users[node] if node.is_tuple else [node], node))
            want(node.operands, level)
        if outputs := sorted(wanted[level], key=lambda node: node.serial):
            behind = reachable(outputs, lambda node, at=level: is_stored(node, at))  # type: ignore[misc]
            steps.append(_Step([node for node in behind if is_stored(node, level)], outputs))
            want(steps[-1].inputs, level)
    return steps[::-1]


def _graph_of(step: _Step) -> Graph:
    new = {node: ops.parameter(node.type) for node in step.inputs}
    inputs = list(new.values())
    for node in reachable(step.outputs, new.__contains__):
        if node not in new:
            new[node] = node.clone([new[x] for x in node.operands])
    return Graph(inputs, [new[node] for node in step.outputs])


class Segments:
    """Runs as an `xla.Executable` does, given a way to exchange data."""

    def __init__(self, graph: Graph, aliases: Mapping[int, int]) -> None:
        self._graph, self._steps = graph, _plan(graph)
        self._borrowed = set(graph.inputs) - {graph.inputs[position] for position in aliases.values()}
        made_by = {node: number for number, step in enumerate(self._steps) for node in step.outputs}
        last_use = {node: number for number, step in enumerate(self._steps) for node in step.inputs}
        last_use |= dict.fromkeys(graph.outputs, len(self._steps))
        for index, position in aliases.items():
            new, old = graph.outputs[index], graph.inputs[position]
            if new in made_by and last_use.get(old, 0) <= made_by[new]:
                step = self._steps[made_by[new]]
                if step.collective is None:
                    step.inputs += [] if last_use.get(old) == made_by[new] else [old]
                    step.aliases[step.outputs.index(new)] = step.inputs.index(old)
                    last_use[old] = made_by[new]
        for number, step in enumerate(self._steps):
            step.spent = {node for node in step.inputs if last_use[node] == number}
            if step.collective is None:
                step.executable = xla.Executable(fence(_graph_of(step)), step.aliases)

    def __call__(self, arguments: Sequence[xla.Buffer], exchange: Exchange | None) -> list[xla.Buffer]:
        if exchange is None:
            raise NotBuiltError(
                "A graph with collectives runs only as a step of a torch_xla job",
                cause="here it has no other ranks to exchange data with",
            )
        exchange.begin(sum(step.collective is not None for step in self._steps))
        values = dict(zip(self._graph.inputs, arguments, strict=True))
        for step in self._steps:
            if step.executable:
                values.update(
                    zip(step.outputs, step.executable([values[x] for x in step.inputs]), strict=False)
                )
            else:
                values.update(self._exchanged(step, values, exchange))
            for node in step.spent:
                del values[node]
        # Each output is a buffer of its own, since a later step may overwrite it.
        taken, outputs = set(self._graph.inputs), []
        for node in self._graph.outputs:
            outputs.append(_copy(values[node], node) if node in taken else values[node])
            taken.add(node)
        return outputs

    def _exchanged(
        self, step: _Step, values: Mapping[Node, xla.Buffer], exchange: Exchange
    ) -> dict[Node, xla.Buffer]:
        node, free = step.collective, step.spent - self._borrowed
        assert node is not None
        buffers = []
        for x in step.inputs:
            buffers.append(_copy(values[x], x) if node.op in OVERWRITING and x not in free else values[x])
            free.discard(x)
        arrays = [xla.memory_of(buffer, x.type) for buffer, x in zip(buffers, step.inputs, strict=True)]
        results = exchange.perform(node, arrays)

        def result(index: int) -> xla.Buffer:
            is_in_place = node.op in OVERWRITING and results[index] is arrays[index]
            return buffers[index] if is_in_place else xla.owned_copy(results[index])

        return {output: result(output.attrs["index"] if node.is_tuple else 0) for output in step.outputs}


def _copy(buffer: xla.Buffer, node: Node) -> xla.Buffer:
    return xla.owned_copy(xla.memory_of(buffer, node.type))
