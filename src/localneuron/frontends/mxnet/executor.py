"""Load, save, bind and run a symbol: its compiled sub-graphs on NeuronCores, and the rest on the CPU."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from localneuron import differences
from localneuron.compiler.flags import Options
from localneuron.compiler.neff.read import real_sdk_error, version_error
from localneuron.compiler.pipeline import run_passes
from localneuron.compiler.program import Role
from localneuron.device.artifact import Artifact
from localneuron.device.model import AUTOMATIC, Weights
from localneuron.errors import DeviceError, DeviceValueError, listing
from localneuron.files import atomic_update, read_consistently, write_text
from localneuron.frontends.common import model_for
from localneuron.frontends.mxnet import params, symbol
from localneuron.frontends.mxnet.programs import Part, lowered, parts_of, read_variables, type_of
from localneuron.frontends.mxnet.symbol import (
    FORMAT,
    FORMAT_VERSION,
    SUBGRAPH,
    Entry,
    Graph,
    Node,
    invalid,
)
from localneuron.host import xla
from localneuron.host.checks import Checked
from localneuron.host.program import HostProgram
from localneuron.simulations import current_simulation
from localneuron.targets.chips import INF1

differences.Harmless("`mx_neuron` also loads, saves and binds checkpoints, in MXNet's place.", "manual")
differences.Harmless(
    "`args_grad` and `grad_req` of a symbol's `bind` have no effect: Inf1 computes no gradient.", "manual"
)

_EXACT = Options(target=INF1, auto_cast="none")


class Context(NamedTuple):
    """Where a symbol's sub-graphs are loaded. `device_id` is the first of the process's cores to use."""

    device_id: int = AUTOMATIC


class Array(np.ndarray):
    """A NumPy array with the methods that scripts call on MXNet's arrays."""

    def asnumpy(self) -> np.ndarray:
        return np.array(self)

    def wait_to_read(self) -> None:
        """Do nothing: the array is already computed."""


def as_array(x: Any) -> np.ndarray:
    return np.asarray(x if isinstance(x, np.ndarray) or not hasattr(x, "asnumpy") else x.asnumpy())


def as_input(x: Any) -> np.ndarray:
    """Convert as `mx.nd.array` does, which turns float64 into float32."""
    array = as_array(x)
    return array.astype(np.float32) if array.dtype == np.float64 else array


class _Subgraph:
    def __init__(self, node: Node, arrays: Mapping[str, np.ndarray], context: Context) -> None:
        if (version := node.attrs.get(FORMAT)) is None:
            raise real_sdk_error(f"The sub-graph {node.name}")
        if version != str(FORMAT_VERSION):
            raise version_error(f"compiled symbol format {FORMAT_VERSION}", f"format {version[:20]}")
        if not node.inputs or node.inputs[-1].node.name not in arrays:
            raise invalid("model", f"the NEFF of {node.name} is not among the parameters")
        artifact = Artifact.of(np.ascontiguousarray(arrays[node.inputs[-1].node.name]).view(np.uint8).data)
        program = artifact.compiled.program
        self._parameters = [program.parameters[i] for i in program.indices(Role.INPUT)]
        if len(self._parameters) != len(node.inputs) - 1:
            raise invalid("model", f"the NEFF among the parameters is not that of {node.name}")
        self._model = model_for(artifact)
        self._model.load(current_simulation(), context.device_id, with_tensors=True)
        self._weights = Weights(current_simulation().executor, artifact, {})

    def __call__(self, arrays: list[np.ndarray]) -> list[xla.Buffer]:
        for parameter, array in zip(self._parameters, arrays, strict=True):
            if (given := type_of(array, parameter.label)) != parameter.type:
                raise DeviceError(
                    f"Incorrect input {parameter.label}: received {given}, expected {parameter.type}.",
                    cause="shapes and types are fixed when the model is compiled",
                    fix="Pad or convert it, or compile the model again.",
                )
        return self._model.execute([xla.from_numpy(array, copy=True) for array in arrays], self._weights)


class _OnCpu:
    """The operators that stay on the CPU. They run uncast, and are rebuilt when their shapes change."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self._built: tuple[dict, HostProgram, list[xla.Buffer]] | None = None
        self._constants: dict[int, tuple[np.ndarray, xla.Buffer]] = {}  # By position.

    def __call__(self, arrays: list[np.ndarray]) -> list[xla.Buffer]:
        types = {name: type_of(array, name) for name, array in zip(self._part.inputs, arrays, strict=True)}
        if not (built := self._built) or built[0] != types:
            program = run_passes(lowered(self._part.graph, types, {})[0], _EXACT)
            host = HostProgram(Checked(program.graph, []), [])
            built = self._built = types, host, host.prepare({})
        return built[1].run([self._buffer(*each) for each in enumerate(arrays)] + built[2])[0]

    def _buffer(self, position: int, array: np.ndarray) -> xla.Buffer:
        """Convert an operand. A file's arrays are misaligned for XLA, so they are copied once and kept."""
        if array.flags.writeable:
            return xla.from_numpy(array)
        if position not in self._constants or self._constants[position][0] is not array:
            self._constants[position] = array, xla.from_numpy(array)
        return self._constants[position][1]


class Executor:
    """What `Symbol.bind` returns."""

    def __init__(self, graph: Graph, context: Context, arrays: Mapping[str, Any]) -> None:
        self.arg_dict = {name: as_array(x) for name, x in arrays.items()}
        self.outputs: list[Array] = []
        self._graph, self._variables = graph, read_variables(graph)
        self._stages: list[tuple[Callable[..., list[xla.Buffer]], list[Entry], list[Entry]]] = []
        for part in parts_of(graph, lambda node: node.op == SUBGRAPH):
            if not part.on_device:
                self._stages.append((_OnCpu(part), list(part.inputs.values()), part.outputs))
                continue
            for node in part.nodes:
                outputs = [Entry(node, i) for i in range(len(node.subgraph.heads) if node.subgraph else 0)]
                self._stages.append((_Subgraph(node, self.arg_dict, context), node.inputs[:-1], outputs))

    def forward(self, is_train: bool = False, **inputs: Any) -> list[Array]:
        """Run the model. `inputs` replace the bound arrays of the same names, for later calls too."""
        if is_train:
            raise DeviceValueError("Inf1 cannot train", cause="forward was given is_train=True")
        if unknown := inputs.keys() - {node.name for node in self._graph.variables}:
            raise TypeError(f"Unknown argument {min(unknown)}")
        given = {name: np.array(as_input(x)) for name, x in inputs.items()}
        arrays = self.arg_dict | given
        if missing := [node.name for node in self._variables if node.name not in arrays]:
            raise invalid(
                "model", f"no array was bound or passed for{listing(missing)}", "Pass each by name."
            )
        values = {Entry(node): as_input(arrays[node.name]) for node in self._variables}
        try:
            for run, taken, made in self._stages:
                values.update(
                    zip(made, map(xla.copy_to_numpy, run([values[x] for x in taken])), strict=False)
                )
            outputs = [values[entry].view(Array) for entry in self._graph.heads]
        except KeyError as error:
            raise invalid("symbol", f"it reads an output that does not exist: {error}") from None
        self.arg_dict.update(given)
        self.outputs = outputs
        return outputs


Arrays = dict[str, np.ndarray]
Prefix = str | os.PathLike[str]


class Symbol(symbol.Graph):
    def bind(
        self,
        ctx: Context,
        args: Mapping[str, Any],
        args_grad: None = None,
        grad_req: str = "null",
        aux_states: Mapping[str, Any] | None = None,
    ) -> Executor:
        """Load each compiled sub-graph. No gradient is computed, whatever `grad_req` says."""
        if not isinstance(ctx, Context):
            raise TypeError(f"ctx must come from mx_neuron.neuron(), and is a {type(ctx).__name__}")
        return Executor(self, ctx, {**args, **(aux_states or {})})

    def save(self, path: Prefix) -> None:
        write_text(path, self.tojson())


def as_symbol(given: Any) -> Symbol:
    """Make a `Symbol` from a file, or from any object with `tojson`, such as MXNet's own symbols."""
    if isinstance(given, str | os.PathLike):
        return Symbol(symbol.load(given).heads)
    if not hasattr(given, "tojson"):
        raise TypeError(
            f"Expected a symbol or its .json file, not a {type(given).__name__}. Export a Gluon block first"
        )
    return Symbol(symbol.parse(given.tojson()).heads)


def as_arrays(given: Mapping[str, Any] | None) -> Arrays:
    return {name: as_array(x) for name, x in (given or {}).items()}


def load_checkpoint(prefix: Prefix, epoch: int) -> tuple[Symbol, Arrays, Arrays]:
    """As `mx.model.load_checkpoint`: the symbol, its arguments and its auxiliary states."""
    paths = [Path(f"{os.fspath(prefix)}-{name}") for name in ("symbol.json", f"{epoch:04}.params")]
    return read_consistently(lambda: paths, lambda: (as_symbol(paths[0]), *params.load(paths[1])))


def save_checkpoint(
    prefix: Prefix, epoch: int, symbol: Any, arg_params: Mapping[str, Any], aux_params: Mapping[str, Any]
) -> None:
    """As `mx.model.save_checkpoint`."""
    checked = as_symbol(symbol)
    folder, name = os.path.split(prefix)
    with atomic_update(folder or os.curdir) as new:
        params.save(new / f"{name}-{epoch:04}.params", as_arrays(arg_params), as_arrays(aux_params))
        checked.save(new / f"{name}-symbol.json")
