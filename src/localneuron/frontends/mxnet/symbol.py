"""Read and write a symbol, which is MXNet's graph in JSON."""

import json
import os
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from localneuron.compiler.errors import CompileError, GraphError
from localneuron.compiler.operators import INF1_MXNET
from localneuron.errors import InputError
from localneuron.files import parse_object, read_text

_EXPORT_AGAIN = "Export the model again, with HybridBlock.export or mx.model.save_checkpoint."


def invalid(what: str, cause: str, fix: str = _EXPORT_AGAIN) -> CompileError:
    """The error for a model file that cannot be used."""
    return GraphError(f"Invalid MXNet {what}", cause=cause, fix=fix).of_inf1()


VARIABLE, SUBGRAPH = "null", "_neuron_subgraph_op"
# The attributes of a compiled sub-graph's node. Its inputs are those of its NEFF, and then that NEFF's bytes.
FORMAT, CORES = "localneuron_format", "neuroncore_pipeline_cores"
FORMAT_VERSION = 1

# Other names of operators, most of them from before MXNet 0.9.
_ALIASES = {
    **{f"_{old}Scalar": f"_{old.lower()}_scalar" for old in "Plus Minus RMinus Mul Div RDiv Power".split()},
    **{f"_{old}": f"_{old.lower()}" for old in ("Maximum", "Minimum", "Power")},
    **dict.fromkeys(["_Plus", "_plus", "_add"], "elemwise_add"),
    **dict.fromkeys(["_Minus", "_minus", "_sub"], "elemwise_sub"),
    **dict.fromkeys(["_Mul", "_mul"], "elemwise_mul"),
    **dict.fromkeys(["_Div", "_div"], "elemwise_div"),
    "ElementWiseSum": "add_n",
    "broadcast_plus": "broadcast_add",
    "broadcast_minus": "broadcast_sub",
    "cast": "Cast",
    "flip": "reverse",
    "identity": "_copy",
    "swapaxes": "SwapAxis",
}


class Entry(NamedTuple):
    """One output of a node."""

    node: "Node"
    position: int = 0


@dataclass(eq=False)
class Node:
    op: str
    name: str
    attrs: Mapping[str, str] = field(default_factory=dict)
    inputs: list[Entry] = field(default_factory=list, repr=False)
    subgraph: "Graph | None" = field(default=None, repr=False)

    @property
    def kind(self) -> str:
        return _ALIASES.get(self.op, self.op)

    @property
    def is_supported(self) -> bool:
        return self.kind in INF1_MXNET or self.op == SUBGRAPH


class Graph:
    """A symbol's graph. It contains only the nodes that its heads, or outputs, need."""

    def __init__(self, heads: Iterable[Entry]) -> None:
        self.heads = list(heads)

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes in depth-first order, as MXNet lists them."""
        done: dict[Node, None] = {}
        pending = [(entry.node, False) for entry in reversed(self.heads)]
        while pending:
            node, is_ready = pending.pop()
            if is_ready:
                done[node] = None
            elif node not in done:
                pending += [(node, True), *((entry.node, False) for entry in reversed(node.inputs))]
        return list(done)

    @property
    def variables(self) -> list[Node]:
        return [node for node in self.nodes if node.op == VARIABLE]

    @property
    def operators(self) -> list[Node]:
        return [node for node in self.nodes if node.op != VARIABLE]

    def described(self) -> dict[str, Any]:
        numbers = {node: number for number, node in enumerate(self.nodes)}

        def links(entries: list[Entry]) -> list[list[int]]:
            return [[numbers[node], position, 0] for node, position in entries]

        nodes = [
            {"op": node.op, "name": node.name, "attrs": dict(node.attrs), "inputs": links(node.inputs)}
            | ({"subgraphs": [node.subgraph.described()]} if node.subgraph else {})
            for node in self.nodes
        ]
        return {
            "nodes": nodes,
            "arg_nodes": [numbers[node] for node in self.variables],
            "heads": links(self.heads),
            "attrs": {"mxnet_version": ["int", 10800]},
        }

    def tojson(self) -> str:
        return json.dumps(self.described(), indent=1)


def _entries(links: Any, earlier: list[Node], what: str) -> list[Entry]:
    if not isinstance(links, list):
        raise ValueError(f"{what} are not a list")
    entries = []
    for link in links:
        match link:
            case [int(number), int(position), *_] if 0 <= number < len(earlier) and position >= 0:
                entries.append(Entry(earlier[number], position))
            case _:
                raise ValueError(f"{what} hold {reprlib.repr(link)}, which names no earlier node's output")
    return entries


def _node(described: Any, earlier: list[Node], is_nested: bool) -> Node:
    match described:
        case {"op": str(op), "name": str(name)} if op.isprintable() and name.isprintable():
            node = Node(
                op, name, {}, _entries(described.get("inputs"), earlier, f"the inputs of {name[:80]!r}")
            )
        case _:
            raise ValueError(f"node {len(earlier)} has no op and name")
    for table in (described.get(key, {}) for key in ("param", "attr", "attrs")):
        if not isinstance(table, dict) or not all(isinstance(value, str) for value in table.values()):
            raise ValueError(f"the attributes of {name[:80]!r} are not all strings")
        node.attrs = {**node.attrs, **table}
    if op == VARIABLE and node.inputs:
        raise ValueError(f"the variable {name[:80]!r} has inputs")
    if op == "BatchNorm" and len(node.inputs) == 3:  # Before MXNet 0.9, auxiliary states were implicit.
        node.inputs += [Entry(Node(VARIABLE, f"{name}_moving_{which}")) for which in ("mean", "var")]
    if op == SUBGRAPH:
        match described.get("subgraphs"):
            case [dict(inner)] if not is_nested:
                node.subgraph = _graph(inner, is_nested=True)
            case _:
                raise ValueError(f"{name[:80]!r} does not hold exactly one plain sub-graph")
    return node


def _graph(table: Mapping[str, Any], is_nested: bool = False) -> Graph:
    if not isinstance(table.get("nodes"), list) or not table.get("heads"):
        raise ValueError("it has no nodes or no heads")
    nodes: list[Node] = []
    for described in table["nodes"]:
        nodes.append(_node(described, nodes, is_nested))
    return Graph(_entries(table["heads"], nodes, "its heads"))


def parse(text: str, name: str = "JSON") -> Graph:
    try:
        return _graph(parse_object(text, ""))
    except InputError as error:
        raise invalid(f"symbol: {name}", error.cause) from None
    except ValueError as error:
        raise invalid(f"symbol: {name}", str(error)) from None


def load(path: str | os.PathLike[str]) -> Graph:
    return parse(read_text(path, "MXNet symbol"), os.fspath(path))
