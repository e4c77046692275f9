"""Partition a graph between the CPU and the device, and lower each device subgraph to a program.

The lowering is TensorFlow's own, to XLA. A node stays on the CPU if that fails or the compiler refuses it.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from localneuron import differences, errors
from localneuron.compiler import operators, refusals
from localneuron.compiler.flags import Options
from localneuron.compiler.inf1.segments import segments
from localneuron.compiler.passes.expand import expand
from localneuron.compiler.program import Parameter, Program, Role
from localneuron.errors import LocalNeuronError, NotBuiltError, Source, user_source, witnessing
from localneuron.frontends.tensorflow import private
from localneuron.frontends.tensorflow.frozen import FrozenGraph, functions_of, node_of
from localneuron.frontends.tensorflow.private import GraphDef, NodeDef, tf
from localneuron.graph import foreign, hlo
from localneuron.graph.ir import Node
from localneuron.graph.mlir import UnreadableGraphError
from localneuron.graph.reader import DynamicShapeError
from localneuron.graph.rewrite import rewrite

_SCOPE = "subgraph"


class Subgraph(NamedTuple):
    names: list[str]  # With the constants and weights that they read.
    inputs: list[str]
    outputs: list[str]


class LoweringError(Exception):
    """A node cannot be lowered. The message says why."""


def subgraph_of(frozen: FrozenGraph, members: Collection[str], constants: Collection[str]) -> Subgraph:
    """The subgraph of `members`, with its own copy of the `constants` that it reads."""
    inside = set(members)
    for name, node in reversed(frozen.nodes.items()):
        if name in inside:
            inside.update(x for x in map(node_of, node.input) if x in constants)
    names = [name for name in frozen.nodes if name in inside]
    inputs = (x for name in names for x in frozen.nodes[name].input if node_of(x) not in inside)
    read = (x for name, node in frozen.nodes.items() if name not in members for x in node.input)
    outputs = (x for x in (*frozen.outputs, *read) if node_of(x) in members)
    return Subgraph(names, list(dict.fromkeys(inputs)), list(dict.fromkeys(outputs)))


def _hlo_of(frozen: FrozenGraph, subgraph: Subgraph, parameters: Sequence[str]) -> bytes:
    nodes = [frozen.nodes[name] for name in subgraph.names if name not in frozen.weights]
    fed = {tensor: f"{_SCOPE}_parameter_{i}" for i, tensor in enumerate(parameters)}
    graph_def = GraphDef(node=nodes, versions=frozen.versions)
    for node in graph_def.node:
        node.input[:] = [fed.get(x, x) for x in node.input]

    def function(*arguments: Any) -> list[Any]:
        given = {f"{name}:0": x for name, x in zip(fed.values(), arguments, strict=True)}
        returned = [f"{fed[x]}:0" if x in fed else x for x in subgraph.outputs]
        return tf.import_graph_def(graph_def, given, returned, _SCOPE)

    for tensor, name in fed.items():
        graph_def.node.append(NodeDef(name=name, op="Placeholder"))
        graph_def.node[-1].attr["dtype"].type = frozen.specs[tensor].dtype.as_datatype_enum
    compiled = tf.function(function, jit_compile=True, autograph=False)
    specs = (frozen.specs[x] for x in parameters)
    return compiled.experimental_get_compiler_ir(*specs)(stage="hlo_serialized")


def _source(frozen: FrozenGraph, location: str) -> Source | None:
    """The source of an XLA operator, which is named after its TensorFlow node."""
    named = re.search(f'"{_SCOPE}/([^"]+)"', location)
    return frozen.source_of(named[1]) if named and named[1] in frozen.nodes else user_source()


def _without_sorts(node: Node) -> list[Node] | None:
    return foreign.sort_as_top_k(node) if node.op == "sort" else None


def lower(frozen: FrozenGraph, subgraph: Subgraph, options: Options) -> Program:
    """Lower a subgraph, or raise `LoweringError` if TensorFlow or the compiler refuses one of its nodes."""
    held = [name for name in subgraph.names if name in frozen.weights]
    tensors = [*subgraph.inputs, *(f"{name}:0" for name in held)]
    try:
        with witnessing():
            graph = hlo.read_trusted(_hlo_of(frozen, subgraph, tensors), partial(_source, frozen))
            graph = rewrite(foreign.normalise(graph), _without_sorts)
            refusals.check(expand(Program.of(graph), options).graph)
    except LocalNeuronError as error:
        is_unbuilt = isinstance(error, NotBuiltError)
        raise LoweringError(
            f"localneuron cannot compute it yet ({error.text})" if is_unbuilt else error.cause
        ) from None
    except DynamicShapeError:
        raise LoweringError("its shape depends on data") from None
    except (tf.errors.OpError, UnreadableGraphError, ValueError) as error:
        reason = "an operand must be constant" if "constant" in str(error) else "XLA cannot compile it"
        raise LoweringError(reason) from error
    count = len(subgraph.inputs)
    names = [f"input{i}" for i in range(count)] + [f"weight{i}" for i in range(len(held))]
    roles = [Role.INPUT] * count + [Role.WEIGHT] * len(held)
    parameters = map(Parameter, names, (x.type for x in graph.inputs), roles, [*subgraph.inputs, *held])
    weights = {name: frozen.weights[label] for name, label in zip(names[count:], held, strict=True)}
    return Program(graph, tuple(parameters), weights)


differences.Matched(
    "Loops, branches, random numbers, strings and data-dependent shapes stay on the CPU.", "inferred"
)
differences.Matched(
    "For Inf1, operators outside the manual's two lists stay on the CPU unless they are chosen.", "inferred"
)
differences.Matched(
    "A subgraph with no matmul or convolution stays on the CPU, if another has one.", "inferred"
)

Chooser = Callable[[NodeDef], bool]

INF1_OPERATORS = operators.INF1_TENSORFLOW | operators.INF1_TENSORFLOW_2
_HEAVY = ("MatMul", "Conv", "Einsum")  # Parts of the names of the operators that are worth a transfer.


class Placement(NamedTuple):
    subgraphs: list[tuple[Subgraph, Program]]
    unsupported: dict[str, str]  # For each node that cannot run on a core, why.


class Overrides(NamedTuple):
    """What the caller of `saved_model.compile` asks of the partition."""

    on_cpu: frozenset[str] = frozenset()  # Names of nodes.
    on_device: frozenset[str] = frozenset()
    least_operations: int | None = None  # Of a subgraph.


NO_OVERRIDES = Overrides()


def is_operation(node: NodeDef) -> bool:
    return node.op not in ("Const", "NoOp", "Placeholder")


def _why_unsupported(node: NodeDef, specs: list[Any], listed: Collection[str] | None) -> str | None:
    if functions_of(node):
        return (
            "it is a call with jit_compile=True" if node.op.endswith("Call") else "it is a loop or a branch"
        )
    if private.is_stateful(node.op):
        return "it has state or an effect"
    for dtype in (spec.dtype for spec in specs):
        if not (dtype.is_floating or dtype.is_integer or dtype is tf.bool):
            return f"the device has no type {dtype.name}"
    if not all(spec.shape.is_fully_defined() for spec in specs):
        return "its shape depends on data"
    return "neuron-cc does not list it" if listed and node.op not in listed else None


def unsupported_nodes(frozen: FrozenGraph, listed: Collection[str] | None) -> dict[str, str]:
    """The nodes that cannot run on a core, as far as can be told without lowering them, with reasons."""
    found, results = {}, frozen.used_results()
    for node in filter(is_operation, frozen.nodes.values()):
        if why := _why_unsupported(
            node, [frozen.specs[x] for x in (*node.input, *results[node.name])], listed
        ):
            found[node.name] = why
    return found


def constants_of(frozen: FrozenGraph, on_cpu: Collection[str]) -> set[str]:
    """The nodes that depend on no input."""
    found = set(frozen.weights)
    for name, node in frozen.nodes.items():
        if node.op != "Placeholder" and name not in on_cpu and found.issuperset(map(node_of, node.input)):
            found.add(name)
    return found


def _groups(frozen: FrozenGraph, members: Collection[str]) -> list[list[str]]:
    runs = segments(list(frozen.nodes), lambda x: map(node_of, frozen.nodes[x].input), members.__contains__)
    return [names for on_device, names in runs if on_device]


def find_unlowerable(frozen: FrozenGraph, names: list[str], options: Options) -> dict[str, str]:
    """Find by bisection which of `names` cannot be lowered, and why."""
    literals = constants_of(frozen, ()) - set(names)
    subgraph, results = subgraph_of(frozen, set(names), literals), frozen.used_results()
    try:
        lower(frozen, subgraph._replace(outputs=[x for n in names for x in results[n]]), options)
    except LoweringError as error:
        if len(names) == 1:
            return {names[0]: str(error)}
        half = len(names) // 2
        return find_unlowerable(frozen, names[:half], options) | find_unlowerable(
            frozen, names[half:], options
        )
    return {}


def place(
    frozen: FrozenGraph,
    options: Options,
    chooser: Chooser | None = None,
    keep_all: bool = False,
    overrides: Overrides = NO_OVERRIDES,
) -> Placement:
    """Partition the graph. Without `chooser` or `keep_all`, subgraphs with little work stay on the CPU."""
    operations = [node for node in frozen.nodes.values() if is_operation(node)]
    declined = {node.name for node in operations if chooser and not chooser(node)} | overrides.on_cpu
    unsupported = unsupported_nodes(
        frozen, INF1_OPERATORS if options.uses_neuron_cc and not chooser else None
    )
    if overrides.on_device:
        unable = unsupported_nodes(frozen, None)
        unsupported = {
            n: why for n, why in unsupported.items() if n in unable or n not in overrides.on_device
        }
    while True:
        on_cpu = declined.union(unsupported)
        constants = constants_of(frozen, on_cpu)
        groups = _groups(frozen, {node.name for node in operations} - on_cpu - constants)
        heavy = [g for g in groups if any(part in frozen.nodes[name].op for name in g for part in _HEAVY)]
        worthwhile = heavy or groups
        if overrides.least_operations is not None:
            worthwhile = [g for g in groups if len(g) >= overrides.least_operations]
        subgraphs = []
        for group in groups:
            if not (chooser or keep_all or group in worthwhile or overrides.on_device.intersection(group)):
                continue
            subgraph = subgraph_of(frozen, set(group), constants)
            try:
                subgraphs.append((subgraph, lower(frozen, subgraph, options)))
            except LoweringError as error:
                suspects = [name for name in subgraph.names if is_operation(frozen.nodes[name])]
                unsupported |= find_unlowerable(frozen, suspects, options) or dict.fromkeys(group, str(error))
                break
        else:
            return Placement(subgraphs, {n: why for n, why in unsupported.items() if n not in declined})


def listing(frozen: FrozenGraph, unsupported: Mapping[str, str]) -> str:
    """Format the unsupported nodes for a message, one on each line."""
    lines = []
    for name, why in unsupported.items():
        source = frozen.sources.get(name)
        place = f" at {source.file}:{source.line}" if source else ""
        lines.append(f"{frozen.nodes[name].op} {name}{place}: {why}")
    return errors.listing(lines)
