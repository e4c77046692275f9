"""Partition a symbol between the CPU and the device, and lower it to a program for the compiler."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from localneuron.compiler.inf1.flags import MAX_ELEMENTS, MAX_RANK
from localneuron.compiler.inf1.segments import segments
from localneuron.compiler.program import Parameter, Program, Role
from localneuron.errors import NotBuiltError, Source, listing
from localneuron.frontends.mxnet import symbol
from localneuron.frontends.mxnet.lowerings import LOWERINGS
from localneuron.frontends.mxnet.lowerings.layers import LOSSES
from localneuron.frontends.mxnet.lowerings.registry import Attributes, Unbuilt, require
from localneuron.frontends.mxnet.symbol import VARIABLE, Entry, invalid
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node, reachable
from localneuron.graph.types import ELEMENT_TYPES, TensorType


def type_of(array: np.ndarray, name: str) -> TensorType:
    if array.dtype not in ELEMENT_TYPES or array.dtype.kind == "c" or not array.size or not array.ndim:
        cause = f"it is {array.dtype}, of shape {list(array.shape)}"
        raise invalid(f"array: {name}", cause, "Give real numbers, in one dimension or more.")
    return TensorType(array.shape, ELEMENT_TYPES[array.dtype])


def operands_of(node: symbol.Node) -> list[Entry]:
    """The inputs that inference reads."""
    return node.inputs[:1] if node.kind in LOSSES else node.inputs


def read_variables(graph: symbol.Graph) -> list[symbol.Node]:
    read = {entry.node for node in graph.nodes for entry in operands_of(node)}
    read.update(entry.node for entry in graph.heads)
    return [node for node in graph.variables if node in read]


def lowered(
    graph: symbol.Graph, inputs: Mapping[str, TensorType], arrays: Mapping[str, np.ndarray]
) -> tuple[Program, dict[Entry, TensorType]]:
    """Return the program, with its inputs in the order of `inputs`, and the type of each symbol value."""
    if unbuilt := [f"{node.op}: {node.name}" for node in graph.operators if node.kind not in LOWERINGS]:
        raise NotBuiltError(
            "Some MXNet operators are not built",
            cause=f"Inf1 leaves these to MXNet, which is not here to run them:{listing(unbuilt)}",
            fix="Export the part of the model that comes before them.",
        )
    names = list(dict.fromkeys(node.name for node in read_variables(graph) if node.name not in inputs))
    if missing := [name for name in names if name not in arrays]:
        cause = f"these are neither inputs nor among the parameters:{listing(missing)}"
        raise invalid("model", cause, "Give each input's shape, and the parameters of this very symbol.")
    parameters = [
        Parameter(f"input{i}", type, Role.INPUT, name) for i, (name, type) in enumerate(inputs.items())
    ]
    parameters += [
        Parameter(f"weight{i}", type_of(arrays[name], name), Role.WEIGHT, name)
        for i, name in enumerate(names)
    ]
    leaves = {parameter.label: ops.parameter(parameter.type) for parameter in parameters}
    values: dict[Entry, Node] = {}
    for node in graph.nodes:
        if node.op != VARIABLE:
            results = _results(node, [_value(values, entry) for entry in operands_of(node)])
            values.update((Entry(node, position), x) for position, x in enumerate(results))
        elif node.name in leaves:
            values[Entry(node)] = leaves[node.name]
    outputs = [_value(values, entry) for entry in graph.heads]
    weights = {p.name: arrays[p.label] for p in parameters if p.role is Role.WEIGHT}
    program = Program(Graph(leaves.values(), outputs), tuple(parameters), weights)
    return program, {entry: x.type for entry, x in values.items()}


def _value(values: Mapping[Entry, Node], entry: Entry) -> Node:
    if entry not in values:
        raise invalid("symbol", f"{entry.node.name[:80]!r} has no output {entry.position} at inference")
    return values[entry]


def _results(node: symbol.Node, operands: Sequence[Node]) -> list[Node]:
    lowering, attrs = LOWERINGS[node.kind], Attributes(node.attrs)
    what = f"{node.name[:80]!r} ({node.op})"
    oldest = ops.parameter(TensorType((), "i1")).serial
    try:
        try:
            inspect.signature(lowering).bind(attrs, *operands)
        except TypeError:
            raise ValueError(f"it cannot have {len(operands)} inputs") from None
        returned = lowering(attrs, *operands)
        results = [returned] if isinstance(returned, Node) else list(returned)
        made = [x for x in reachable(results, lambda x: x.serial < oldest) if x.serial > oldest]
        for x in results:
            require(x.rank and min(x.shape) > 0, f"its result would have the shape {list(x.shape)}")
        for type in (type for x in made for type in x.result_types):
            is_sane = len(type.shape) <= MAX_RANK and type.size <= MAX_ELEMENTS
            require(is_sane, f"it would make over {MAX_RANK} dimensions or 2**40 elements")
    except Unbuilt as error:
        raise NotBuiltError(f"This use of {node.op} is not built", cause=f"{what} has {error}") from None
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        given = ", ".join(str(x.type) for x in operands[:8]) or "nothing"
        fix = "Check the inputs' shapes and types, and that the parameters are this symbol's."
        raise invalid("model", f"{what} cannot be computed from {given}: {error}", fix) from None
    for x in made:
        x.source = Source("", 0, node.name, node.op)
    return results


class Part(NamedTuple):
    """A segment of a symbol whose operators are computed together."""

    on_device: bool
    nodes: list[symbol.Node]
    graph: symbol.Graph  # A copy of the nodes, with a variable for each value that they take from elsewhere.
    inputs: dict[str, Entry]  # By those variables' names.
    outputs: list[Entry]


def parts_of(graph: symbol.Graph, on_device: Callable[[symbol.Node], bool]) -> list[Part]:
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


def _part(on_device: bool, nodes: list[symbol.Node], outputs: list[Entry], taken: set[str]) -> Part:
    copies: dict[symbol.Node, symbol.Node] = {}
    variables: dict[Entry, symbol.Node] = {}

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
            variables[entry] = symbol.Node(VARIABLE, name)
        return Entry(variables[entry])

    for node in nodes:
        copies[node] = symbol.Node(
            node.op, node.name, node.attrs, list(map(copy, operands_of(node))), node.subgraph
        )
    inputs = {variable.name: entry for entry, variable in variables.items()}
    return Part(on_device, nodes, symbol.Graph(map(copy, outputs)), inputs, outputs)
