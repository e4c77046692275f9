"""Store a graph as portable StableHLO bytecode, and read it back.

A compile reads twice what it has only just written, to start from the same graph as any other process.
For plain operators that graph is known without MLIR, whose bindings take ten times as long.
"""

import threading

from localneuron.graph import forms, mlir, ops, printer, reader
from localneuron.graph.attributes import Raw
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rebuild

# Those whose attributes come back from bytecode as they were.
_PLAIN = (ops.ELEMENTWISE | ops.MATRIX | ops.MOVEMENT) - {"clamp"} | frozenset(
    "all_gather all_reduce bitcast_convert constant iota reduce reduce_scatter reduce_window result scatter "
    "top_k".split()
)


class _Written(threading.local):
    last: tuple[bytes, Graph] | None = None


_written = _Written()


def _is_plain(node: Node) -> bool:
    return node.op in _PLAIN and not node.regions and Raw not in map(type, node.attrs.values())


def _read_back(node: Node, operands: list[Node]) -> Node | list[Node]:
    if node.op == "constant":
        return reader.constant(node.attrs["value"].array.reshape(-1), node.type)
    copy = Node(node.op, operands, node.type, node.attrs)
    return reader.canonical(copy) if node.op in reader.NORMALIZED else copy


def _stays(node: Node) -> bool:
    """Whether a plain node comes back as it is."""
    if node.op not in reader.NORMALIZED and node.op != "constant":
        return not node.is_tuple
    operands = [ops.parameter(x.type) for x in node.operands]
    built = _read_back(node, operands)
    copy = built if isinstance(built, Node) else built[0]
    return (copy.op, copy.attrs, list(copy.operands)) == (node.op, node.attrs, operands)


def write(graph: Graph) -> bytes:
    data, _written.last = mlir.to_portable(printer.to_text(graph)), None
    grouped = forms.of(graph)
    if all(map(_is_plain, grouped.examples)):
        changing = {number for number, node in enumerate(grouped.examples) if not _stays(node)}
        only = {x for x, number in zip(graph.nodes, grouped.numbers, strict=True) if number in changing}
        # An operator with no source comes back with that of its first user.
        only.update(user for x in graph.nodes if x.source is None for user in graph.users[x])
        # A front end's own kind of parameter may hold a tensor's data.
        if only or any(type(x) is not Node for x in graph.inputs):
            inputs = [ops.parameter(node.type) for node in graph.inputs]
            graph = Graph(inputs, rebuild(graph, inputs, _read_back, only))
        _written.last = data, graph
    return data


def read(data: bytes) -> Graph:
    last, _written.last = _written.last, None
    return last[1] if last and last[0] == data else reader.read(mlir.parse_portable(data))
