"""Replace a graph's collectives with the results that they gave, so that one rank can run it again."""

import functools

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rebuild
from localneuron.graph.types import is_float


def _own_share(node: Node, x: Node, like: Node) -> Node:
    """About what the collective would give if every rank brought `x`."""
    flat = ops.reshape(x, (-1,))
    if like.size > x.size:
        flat = ops.concatenate([flat] * (like.size // x.size), 0)
    elif like.size < x.size:
        flat = ops.reduce("add", ops.reshape(flat, (-1, like.size)), [0])
    elif node.attrs.get("combiner") == "add" and (groups := node.attrs.get("replica_groups")):
        flat *= len(groups[0])
    return ops.reshape(flat, like.shape)


def _replayed(node: Node, x: Node, recorded: Node) -> Node:
    """The device's infinities, and its sums that underflowed, must not pass for what fp32 gives too."""
    if not is_float(x.dtype) or not x.size:
        return recorded
    trusted = [ops.unary("is_finite", recorded)]
    trusted += [ops.ne(recorded, 0)] if node.op == "all_reduce" else []
    return ops.select(functools.reduce(Node.__and__, trusted), recorded, _own_share(node, x, recorded))


def with_recorded_collectives(graph: Graph) -> tuple[Graph, list[Node]]:
    """The graph with a further parameter for each result of a collective, and those parameters."""
    recorded: list[Node] = []

    def build(node: Node, operands: list[Node]) -> Node | list[Node]:
        if node.op not in ops.COLLECTIVES:
            return node.clone(operands)
        own = list(map(ops.parameter, node.result_types))
        recorded.extend(own)
        return [_replayed(node, x, result) for x, result in zip(operands, own, strict=True)]

    # With parameters of its own, it keeps none of the user's tensors alive.
    inputs = [ops.parameter(node.type) for node in graph.inputs]
    outputs = rebuild(graph, inputs, build)
    return Graph([*inputs, *recorded], outputs), recorded
