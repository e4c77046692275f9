"""Read the model for `neuron-cc compile --framework MXNET`, which leaves no operator to the CPU."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from localneuron import differences
from localneuron.compiler.errors import GraphError
from localneuron.compiler.inf1.flags import usage_error
from localneuron.compiler.inf1.io_config import IoConfig
from localneuron.compiler.program import Program
from localneuron.frontends.mxnet import params, symbol
from localneuron.frontends.mxnet.lowerings.registry import Attributes
from localneuron.frontends.mxnet.programs import lowered, read_variables
from localneuron.frontends.mxnet.symbol import SUBGRAPH, Entry, Graph, Node, invalid, listing
from localneuron.graph.types import TensorType

UNLISTED = differences.Refusal(
    "`neuron-cc --framework MXNET` refuses a graph with an unlisted operator. The wording is ours.",
    "manual",
    raises=GraphError,
)


def program_of_files(paths: Sequence[Path], config: IoConfig) -> Program:
    """Read a program from the symbol file and the parameter file, given in either order."""
    symbol_path, params_path = sorted(paths, key=lambda path: path.suffix != ".json")
    graph = symbol.load(symbol_path)
    if any(node.op == SUBGRAPH for node in graph.nodes):
        raise invalid(f"symbol: {symbol_path}", "it is compiled already", "Give the original model.")
    nodes = {node.name: node for node in graph.nodes}
    graph = Graph(_output(name, nodes) for name in config.outputs) if config.outputs else graph
    if refused := [node for node in graph.operators if not node.is_supported]:
        raise UNLISTED.error(
            f"Unsupported operators: {', '.join(sorted({node.op for node in refused}))}",
            cause=f"Inf1 has none of{listing([f'{node.op}: {node.name}' for node in refused])}",
            fix="Name earlier outputs in --io-config, or let mx_neuron.compile leave these to the CPU.",
        )
    args, aux = params.load(params_path)
    arrays, variables = args | aux, {node.name: node for node in read_variables(graph)}
    inputs = {name if name in variables else name.removesuffix(":0"): t for name, t in config.inputs.items()}
    free = {name: node for name, node in variables.items() if name not in arrays}
    if unknown := [name for name in inputs if name not in variables]:
        raise usage_error(f"argument --io-config: no input is called {unknown[0]!r}", _inputs_are(free))
    inputs |= {name: _declared(node, free) for name, node in free.items() if name not in inputs}
    return lowered(graph, inputs, arrays)[0]


def _inputs_are(free: Mapping[str, Node]) -> str:
    return f"Give --io-config the shape and type of what is not among the parameters:{listing(list(free))}"


def _declared(variable: Node, free: Mapping[str, Node]) -> TensorType:
    """The type of an input whose shape the symbol declares itself. It is taken to be float32."""
    try:
        shape = Attributes(variable.attrs).wholes("__shape__")
    except ValueError:
        shape = []
    if not shape or min(shape) < 1 or variable.attrs.get("__dtype__", "0") != "0":
        raise usage_error(f"the shape and type of {variable.name!r} are unknown", _inputs_are(free))
    return TensorType(tuple(shape), "f32")


def _output(name: str, nodes: Mapping[str, Node]) -> Entry:
    """Find an output by its node's name, or by MXNet's name for it, such as `split0_output1`."""
    parts = re.fullmatch(r"(.*?)(?:_output(\d{0,6}))?(?::(\d{1,6}))?", name, re.DOTALL)
    if name in nodes:
        return Entry(nodes[name])
    if parts and parts[1] in nodes:
        return Entry(nodes[parts[1]], int(parts[2] or parts[3] or 0))
    last = ", ".join(list(nodes)[-3:])
    raise usage_error(f"argument --io-config: no output is called {name!r}", f"The last nodes are {last}.")
