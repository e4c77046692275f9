"""Cut a symbol into the runs of operators that are computed together."""

from collections.abc import Callable
from typing import NamedTuple

from localneuron.compiler.inf1.segments import segments
from localneuron.frontends.mxnet.programs import operands_of
from localneuron.frontends.mxnet.symbol import VARIABLE, Entry, Graph, Node


class Part(NamedTuple):
    on_device: bool
    nodes: list[Node]
    graph: Graph  # A copy of the nodes, with a variable for each value that they take from elsewhere.
    inputs: dict[str, Entry]  # By those variables' names.
    outputs: list[Entry]


def parts_of(graph: Graph, on_device: Callable[[Node], bool]) -> list[Part]:
    runs = segments(graph.operators, lambda node: [entry.node for entry in node.inputs], on_device)
    home = {node: number for number, (_, nodes) in enumerate(runs) for node in nodes}
    crossing = (
        entry for node in graph.operators for entry in node.inputs if home.get(entry.node) != home[node]
    )
    wanted = list(dict.fromkeys([*graph.heads, *crossing]))
    taken = {node.name for node in graph.variables}
    return [
        _part(*run, [entry for entry in wanted if home.get(entry.node) == number], taken)
        for number, run in enumerate(runs)
    ]


def _part(on_device: bool, nodes: list[Node], outputs: list[Entry], taken: set[str]) -> Part:
    copies: dict[Node, Node] = {}
    variables: dict[Entry, Node] = {}

    def copy(entry: Entry) -> Entry:
        if entry.node in copies:
            return Entry(copies[entry.node], entry.position)
        if entry not in variables:
            name = entry.node.name
            if entry.node.op != VARIABLE:
                name += f"_output{entry.position}"
                while name in taken:  # Gluon gives many operators one name.
                    name += "_"
                taken.add(name)
            variables[entry] = Node(VARIABLE, name)
        return Entry(variables[entry])

    for node in nodes:
        copies[node] = Node(node.op, node.name, node.attrs, list(map(copy, operands_of(node))), node.subgraph)
    inputs = {variable.name: entry for entry, variable in variables.items()}
    return Part(on_device, nodes, Graph(map(copy, outputs)), inputs, outputs)
