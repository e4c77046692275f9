"""Split a graph into what is computed once, from weights and constants, and what is computed on each call."""

from collections.abc import Collection
from typing import NamedTuple

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node, reachable
from localneuron.graph.rewrite import substitute

# Up to this size a prepared value may outgrow the weights that it comes from, and is prepared with the
# other small ones in one step.
SMALL_BYTES = 2**18
_FREE_TO_RECOMPUTE = frozenset({"broadcast_in_dim", "constant", "iota"})


class Precomputation(NamedTuple):
    """A graph that computes some of the main graph's arguments from the weights, once, at load."""

    graph: Graph
    parameters: list[int]  # The positions of its inputs among those of the original graph.


class Split(NamedTuple):
    main: Graph  # Takes the variable parameters, in order, and then the outputs of each recipe.
    precomputations: list[Precomputation]


def fixed_values(graph: Graph, fixed: Collection[int]) -> dict[Node, int]:
    """Map each value that is the same in every call to the bytes of the largest weight that it needs."""
    found = {graph.inputs[i]: graph.inputs[i].type.nbytes for i in fixed}
    for node in graph.nodes:
        varies = node.op == "rng" or ops.is_runtime_op(node)
        if not varies and all(x in found for x in node.operands):
            found[node] = max((found[x] for x in node.operands), default=0)
    return found


def room_for(weight_bytes: int) -> int:
    """Return the most bytes that a value precomputed from a weight may take. Packing pads a little."""
    return max(weight_bytes + weight_bytes // 8, SMALL_BYTES)


def hoist(graph: Graph, fixed: Collection[int]) -> Split:
    """Split `graph`. `fixed` are the positions of the parameters that keep their value between calls."""
    position = {node: i for i, node in enumerate(graph.inputs)}
    weight_bytes = fixed_values(graph, fixed)

    def is_worth_keeping(node: Node) -> bool:
        if node not in weight_bytes or node.is_tuple or node.op in _FREE_TO_RECOMPUTE:
            return False
        is_constant_scalar = node.size == 1 and not weight_bytes[node]
        if node.op == "reshape" or is_constant_scalar or ops.splat_value(node) is not None:
            return False
        return node.type.nbytes <= room_for(weight_bytes[node])

    kept, seen, pending = [], set(graph.outputs), list(set(graph.outputs))
    while pending:
        node = pending.pop()
        if is_worth_keeping(node):
            kept.append(node)
        else:
            fresh = set(node.operands) - seen
            seen |= fresh
            pending += fresh
    kept.sort(key=lambda node: node.serial)

    alone = [node for node in kept if node.op == "parameter" or weight_bytes[node] > SMALL_BYTES]
    together = [node for node in kept if node.op != "parameter" and weight_bytes[node] <= SMALL_BYTES]
    groups = [[node] for node in alone] + ([together] if together else [])
    precomputations = []
    for outputs in groups:
        inputs = [node for node in reachable(outputs) if node.op == "parameter"]
        precomputations.append(Precomputation(Graph(inputs, outputs), [position[node] for node in inputs]))
    prepared = {node: ops.parameter(node.type) for outputs in groups for node in outputs}
    variable = [node for node in graph.inputs if node not in weight_bytes]
    return Split(substitute(graph, [*variable, *prepared.values()], prepared), precomputations)


def weights_last(graph: Graph, fixed: Collection[int]) -> Split:
    """Split `graph` as `hoist` does, but pass the weights as they are."""
    weights = {graph.inputs[position]: position for position in fixed}
    variable = [node for node in graph.inputs if node not in weights]
    main = Graph([*variable, *weights], graph.outputs) if weights else graph
    return Split(main, [Precomputation(Graph([x], [x]), [position]) for x, position in weights.items()])
