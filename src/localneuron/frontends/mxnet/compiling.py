"""Compile a symbol, for `mx_neuron.compile` and for `neuron-cc compile --framework MXNET`.

The first leaves unsupported operators to the CPU, and the second refuses them.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from localneuron import differences, events
from localneuron.compiler import workdir
from localneuron.compiler.errors import GraphError
from localneuron.compiler.flags import Options, split
from localneuron.compiler.inf1 import flags
from localneuron.compiler.inf1.flags import IoConfig, usage_error
from localneuron.compiler.program import Program, Role
from localneuron.errors import listing, user_source
from localneuron.frontends.common import compile_neff
from localneuron.frontends.mxnet import params, symbol
from localneuron.frontends.mxnet.executor import Arrays, Symbol, as_arrays, as_input, as_symbol
from localneuron.frontends.mxnet.lowerings.registry import Attributes
from localneuron.frontends.mxnet.programs import lowered, parts_of, read_variables, type_of
from localneuron.frontends.mxnet.symbol import (
    CORES,
    FORMAT,
    FORMAT_VERSION,
    SUBGRAPH,
    VARIABLE,
    Entry,
    Graph,
    Node,
    invalid,
)
from localneuron.graph.types import TensorType
from localneuron.settings.inf1 import SUBGRAPH_INFO
from localneuron.simulations import current_events

differences.NotBuilt(
    "MXNet itself: `import mxnet`, `mxnet.contrib.neuron`, and `mx_neuron.compile` of a Gluon block",
    "MXNet does not import with current NumPy. The import fails, and a block is a `TypeError`. Export it, "
    "and compile its files.",
)
differences.NotBuilt(
    "MXNet's sparse arrays, channels-last layouts, `same` pooling, projected, clipped or variable-length "
    "`RNN`, and rarer operators that Inf1 leaves to the CPU, such as those of detection",
    "MXNet is not there to compute them, so each needs a lowering of our own. The error names the nodes.",
)


def compile(
    obj: Any,
    args: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    aux: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Any] | None = None,
    *,
    excl_node_names: Collection[str] = (),
    work_dir: str | os.PathLike[str] = ".",
    **compile_args: Any,
) -> tuple[Symbol, Arrays, Arrays]:
    """Compile the operators that Inf1 takes, and return the new symbol, arguments and auxiliary states.

    Args:
        obj: A symbol, or its .json file.
        args: Its arguments by name, or its .params file.
        aux: Its auxiliary states by name, unless `args` is a file.
        inputs: An example of each input by name, whose shape and type are then fixed.
        excl_node_names: The names of nodes to leave to the CPU.
        work_dir: Where each sub-graph leaves its files, if SUBGRAPH_INFO is 1.
        compile_args: Flags of `neuron-cc` with their values. `flags` lists further words.
    """
    words = _words(compile_args)
    options, graph = flags.parse(words), as_symbol(obj)
    args, aux = (
        params.load(args) if isinstance(args, str | os.PathLike) else (as_arrays(args), as_arrays(aux))
    )
    examples = {name: as_input(x) for name, x in (inputs or {}).items()}
    _check(graph, examples, excl_node_names)
    arrays = {name: array for name, array in (args | aux).items() if name not in examples}
    _, types = lowered(graph, {name: type_of(x, name) for name, x in examples.items()}, arrays)

    new = {Entry(node): Entry(node) for node in graph.variables}
    neffs: Arrays = {}
    for part in parts_of(graph, lambda node: node.is_supported and node.name not in excl_node_names):
        if not part.on_device:
            for node in part.nodes:
                copy = Node(node.op, node.name, node.attrs, [new[entry] for entry in node.inputs])
                outputs = (Entry(node, position) for position in range(len(types)))
                new.update((x, Entry(copy, x.position)) for x in takewhile(types.__contains__, outputs))
                current_events().record(events.Fallback(f"{node.op} ({node.name})", user_source()))
            continue
        name = f"{SUBGRAPH}{len(neffs)}"
        passed = {label: entry for label, entry in part.inputs.items() if label not in arrays}
        program, _ = lowered(part.graph, {label: types[entry] for label, entry in passed.items()}, arrays)
        folder = workdir.create(Path(work_dir, f".{name}")) if SUBGRAPH_INFO.get() else None
        neffs[f"{name}_neff"] = _neff(name, program, options, words, folder, examples)
        attrs = {FORMAT: str(FORMAT_VERSION), CORES: str(options.pipeline_cores)}
        taken = [*(new[entry] for entry in passed.values()), Entry(Node(VARIABLE, f"{name}_neff"))]
        fused = Node(SUBGRAPH, name, attrs, taken, part.graph)
        new.update((entry, Entry(fused, position)) for position, entry in enumerate(part.outputs))
    compiled = Symbol(new[entry] for entry in graph.heads)
    kept = {node.name for node in compiled.variables}
    args, aux = ({name: x for name, x in table.items() if name in kept} for table in (args, aux))
    return compiled, args | neffs, aux


def _words(compile_args: Mapping[str, Any]) -> list[str]:
    words = []
    for key, value in compile_args.items():
        if key != "flags" and not key.startswith("-"):
            raise TypeError(f"compile() got an unexpected keyword argument {key!r}")
        values = split(value if isinstance(value, list | tuple) else [] if value is True else str(value))
        words += values if key == "flags" else [key, *values] * (value is not False)
    return words


def _check(graph: Symbol, examples: Arrays, excluded: Collection[str]) -> None:
    if any(node.op == SUBGRAPH for node in graph.nodes):
        raise invalid("symbol", "it is compiled already", "Give the original model.")
    if unknown := examples.keys() - {node.name for node in graph.variables}:
        raise invalid("inputs", f"the symbol has no input {min(unknown)!r}", "Name each as the symbol does.")
    if unknown := set(excluded) - {node.name for node in graph.nodes}:
        fix = "Give a list of the names that mx_neuron_check_model.py --show_names prints."
        raise invalid("excl_node_names", f"the symbol has no node {min(unknown)!r}", fix)


def _neff(
    name: str, program: Program, options: Options, words: list[str], folder: Path | None, examples: Arrays
) -> np.ndarray:
    artifact = compile_neff(program, options, words, folder, name)

    def example() -> list[np.ndarray]:
        """The sub-graph's example inputs, which are known only if it comes first in the model."""
        labels = [program.parameters[i].label for i in program.indices(Role.INPUT)]
        return (
            [*map(examples.__getitem__, labels), *program.weights.values()]
            if set(labels) <= set(examples)
            else []
        )

    current_events().record(events.Built(name, artifact, program, example=example))
    neff = np.frombuffer(artifact.data, np.uint8)
    neff.flags.writeable = False
    return neff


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
