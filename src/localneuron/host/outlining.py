"""Divide a long graph into functions that it calls in turn.

XLA's runtime compares each kernel of a function with all the earlier ones, to find which may run at once.
Where they reuse the same memory, as in an unrolled loop, that takes time with the cube of their number.
"""

import itertools

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node, reachable

# Each of these ends a kernel, so a function that starts with one splits little that XLA would have fused.
_KERNELS = ops.MATRIX | frozenset(
    "concatenate custom_call dynamic_update_slice gather map reduce reduce_window scatter while".split()
)
_REPEATED = frozenset("bitcast_convert broadcast_in_dim constant iota reshape slice transpose".split())
_MOST_KERNELS_IN_ONE, _MOST_LARGE_KERNELS_IN_ONE, _KERNELS_IN_A_FUNCTION = 1000, 4000, 200
_SMALL_BYTES = 2**24


def _is_long(graph: Graph) -> bool:
    """Functions take up to a fifth more memory. Small tensors make that harmless, and reuse memory most."""
    kernels = [node for node in graph.nodes if node.op in _KERNELS]
    if len(kernels) <= _MOST_KERNELS_IN_ONE:
        return False
    is_small = sum(type.nbytes for node in kernels for type in node.result_types) <= _SMALL_BYTES
    return is_small or len(kernels) > _MOST_LARGE_KERNELS_IN_ONE


def _parts(graph: Graph) -> dict[Node, int]:
    """Number the function of each node. Views and constants have none: each user makes its own."""
    parts: dict[Node, int] = {}
    counts = itertools.accumulate(node.op in _KERNELS for node in graph.nodes)
    for node, count in zip(graph.nodes, counts, strict=True):
        if node.op == "result":
            parts[node] = parts[node.operands[0]]
        elif node.op not in _REPEATED:
            parts[node] = count // _KERNELS_IN_A_FUNCTION
    return parts


def outlined(graph: Graph) -> Graph:
    """Return a graph of `call` nodes in place of a long one, and any other as it is."""
    if not _is_long(graph):
        return graph
    parts = _parts(graph)
    count = max(parts.values()) + 1
    wanted: list[set[Node]] = [*(set() for _ in range(count)), set(graph.outputs)]
    functions = []
    for number in range(count, -1, -1):  # The last stands for the graph's own outputs.

        def is_given(node: Node, number: int = number) -> bool:
            return node.op == "parameter" or parts.get(node, number) < number

        outputs = sorted(wanted[number], key=lambda node: node.serial)
        behind = reachable(outputs, is_given)
        for node in behind:
            if node in parts and is_given(node):
                wanted[parts[node]].add(node)
        functions.append(
            (outputs, [x for x in behind if is_given(x)], [x for x in behind if not is_given(x)])
        )

    def copied(nodes: list[Node], new: dict[Node, Node]) -> dict[Node, Node]:
        for node in nodes:
            new[node] = node.clone([new[x] for x in node.operands])
        return new

    values = {x: x for x in graph.inputs}
    for outputs, inputs, nodes in reversed(functions[1:]):
        if outputs:
            parameters = [ops.parameter(x.type) for x in inputs]
            inner = copied(nodes, dict(zip(inputs, parameters, strict=True)))
            body, types = Graph(parameters, [inner[x] for x in outputs]), tuple(x.type for x in outputs)
            call = Node(
                "call", [values[x] for x in inputs], types if len(types) > 1 else types[0], {}, (body,)
            )
            values.update(zip(outputs, call.results(), strict=True))
    values = copied(functions[0][2], values)
    return Graph(graph.inputs, [values[x] for x in graph.outputs])
