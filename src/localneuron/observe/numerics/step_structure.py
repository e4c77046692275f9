"""Find the parts of a training step in its graph: the backward pass, the gradients and the updates."""

import heapq
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from localneuron.device.executions import BATCH, OPTIMIZER_STATE, WEIGHT
from localneuron.errors import BACKWARD, Source
from localneuron.graph.ir import Graph, Node, reachable
from localneuron.graph.types import is_float

_SAME_VALUES = frozenset({"convert", "optimization_barrier", "reshape"})
_TOKEN_TYPES = "i32", "i64"
_ARITHMETIC = frozenset({"add", "divide", "multiply", "negate", "subtract"})
_MOST_STEPS_BACK = 16  # From a new weight to the old one.


class Update(NamedTuple):
    """An output that is an input plus something, as a new weight is."""

    old: int  # A position among the inputs.
    new: int  # A position among the outputs.
    addition: Node

    @property
    def source(self) -> Source | None:
        return self.addition.source


def is_backward(source: Source | None) -> bool:
    """Return whether a source is in the backward pass, by PyTorch's mark or JAX's operator scope."""
    return source is not None and (source.module == BACKWARD or "transpose(jvp(" in source.operator)


def holds_floats(node: Node) -> bool:
    return not node.is_tuple and is_float(node.dtype) and node.size > 0


def _before_casts(node: Node) -> Node:
    while node.op in _SAME_VALUES:
        node = node.operands[0]
    return node


def _before_broadcast(node: Node) -> Node:
    while node.op in _SAME_VALUES or node.op == "broadcast_in_dim":
        node = node.operands[0]
    return node


def _is_scalar(node: Node) -> bool:
    return _before_broadcast(node).size == 1


def _additive_operands(node: Node) -> Iterable[Node]:
    """Return the operands whose values carry over into `node`, at most scaled or shifted."""
    match node.op:
        case "add":
            return node.operands
        case "subtract":
            return node.operands[:1]
        case "select" | "clamp":
            return node.operands[1:]
        case "multiply":
            x, y = node.operands
            return [x] * _is_scalar(y) + [y] * _is_scalar(x)
    return node.operands if node.op in _SAME_VALUES else ()


class StepStructure:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.backward = {node for node in graph.nodes if is_backward(node.source)}
        self.up_to_backward = set(reachable(self.backward))
        self.from_backward = self.computed_from(self.backward)

    def computed_from(self, nodes: Iterable[Node]) -> set[Node]:
        found = set(nodes)
        for node in self._graph.nodes:
            if not found.isdisjoint(node.operands):
                found.add(node)
        return found

    @cached_property
    def gradients(self) -> list[Node]:
        """The values that the backward pass hands to the rest of the step."""
        graph = self._graph
        return [
            node
            for node in graph.nodes
            if node in self.backward
            and holds_floats(node)
            and (node in graph.output_set or not self.up_to_backward.issuperset(graph.users[node]))
        ]

    @cached_property
    def differentiated(self) -> set[int]:
        """The positions of the inputs that the backward pass reads, and that have a gradient's shape."""
        shapes = {node.shape for node in self._graph.outputs if node in self.from_backward}
        return {
            position
            for position, node in enumerate(self._graph.inputs)
            if node in self.up_to_backward and is_float(node.dtype) and node.size > 1 and node.shape in shapes
        }

    @cached_property
    def sums(self) -> list[Update]:
        """Candidate weight updates. The shortest path wins, as weight decay also feeds the momentum."""
        positions = {node: position for position, node in enumerate(self._graph.inputs)}
        ways = [
            (length, Update(positions[old], index, addition))
            for index, new in enumerate(self._graph.outputs)
            if holds_floats(new)
            for length, old, addition in self._paths_to_inputs(new)
            if old.shape == new.shape
        ]
        olds: set[int] = set()
        news: set[int] = set()
        found = []
        for _, update in sorted(ways, key=lambda way: way[0]):
            if update.old not in olds and update.new not in news:
                olds.add(update.old)
                news.add(update.new)
                found.append(update)
        return found

    def _paths_to_inputs(self, new: Node) -> Iterator[tuple[tuple[int, int], Node, Node]]:
        """Yield each input that adds into `new`, as the path's length, the input and the last addition."""
        pending: list[tuple[tuple[int, int], int, Node, Node | None]] = [((0, 0), new.serial, new, None)]
        seen = {new}
        while pending:
            (scalings, steps), _, node, addition = heapq.heappop(pending)
            if node.op == "parameter" and addition is not None:
                yield (scalings, steps), node, addition
            if node in self.backward or steps == _MOST_STEPS_BACK:
                continue
            if addition is None and node.op in ("add", "subtract"):
                addition = node
            length = scalings + (node.op == "multiply"), steps + (node.op not in _SAME_VALUES)
            for operand in _additive_operands(node):
                if operand not in seen:
                    seen.add(operand)
                    heapq.heappush(pending, (length, operand.serial, operand, addition))

    def roles(self) -> dict[int, str]:
        """Give a training step's inputs their roles. Floats that are only read get none."""
        inputs, outputs = self._graph.inputs, self._graph.outputs
        roles = {i: BATCH for i, x in enumerate(inputs) if x.rank and x.dtype in _TOKEN_TYPES}
        roles |= {u.old: OPTIMIZER_STATE for u in self.sums if outputs[u.new] in self.from_backward}
        return roles | dict.fromkeys(self.differentiated, WEIGHT)

    def rate_of(self, update: Update) -> Node | None:
        """Find the learning rate: the outermost scalar that scales the update, unless it is a constant."""
        old, level = self._graph.inputs[update.old], [update.addition]
        for _ in range(_MOST_STEPS_BACK):
            for node in level:
                if node.op == "multiply" and old not in map(_before_casts, node.operands):
                    for x in map(_before_broadcast, node.operands):
                        if x.size == 1 and x.op != "constant" and x not in self.from_backward:
                            return x
            terms = (x for node in level for x in node.operands[: 1 if node.op == "divide" else None])
            behind = dict.fromkeys(map(_before_casts, terms))
            level = [node for node in behind if node.op in _ARITHMETIC and node not in self.backward]
        return None

    @cached_property
    def _subtracted(self) -> set[Node]:
        """The values that the optimizer subtracts from something, and whose difference it then adds."""
        added = {
            _before_casts(x)
            for node in self._graph.nodes
            if node.op in ("add", "subtract")
            for x in node.operands
        }
        differences = (node for node in added if node.op == "subtract" and node not in self.up_to_backward)
        return {_before_casts(node.operands[1]) for node in differences}

    def is_compensated(self, update: Update) -> bool:
        """Return whether the rounding error is carried over, by Kahan summation or a master copy."""
        ends = self._graph.inputs[update.old], _before_casts(self._graph.outputs[update.new])
        return not self._subtracted.isdisjoint(ends)
