"""Turn some of a graph's nodes into a program, through TensorFlow's own lowering to XLA."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from localneuron.compiler import refusals
from localneuron.compiler.flags import Options
from localneuron.compiler.passes.expand import expand
from localneuron.compiler.program import Parameter, Program, Role
from localneuron.errors import LocalNeuronError, NotBuiltError, Source, user_source, witnessing
from localneuron.frontends.tensorflow.frozen import FrozenGraph, node_of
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
