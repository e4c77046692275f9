"""The two steps of the second `ModelBuilder`: `trace` records a bucket, and `compile` makes its NEFF."""

import inspect
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from localneuron.compiler import flags, workdir
from localneuron.compiler.program import Role
from localneuron.device import span
from localneuron.device.artifact import Artifact
from localneuron.errors import DeviceValueError
from localneuron.files import atomic_write
from localneuron.files.writing import FilePath
from localneuron.frontends.common import default_options
from localneuron.frontends.torch.install import install
from localneuron.frontends.torch.tracing import pipeline, structure
from localneuron.frontends.torch.tracing.capture import Capture, capture
from localneuron.graph import hlo
from localneuron.libraries.nxd import grid
from localneuron.libraries.nxd.groups import sharing_one_graph

_DEFAULT_FLAGS = "--enable-saturate-infinity --auto-cast=none --model-type=transformer -O1"


class ModelBuilderConstants:
    NEFF_FILE, GRAPH_HLO_FILE = "graph.neff", "graph.hlo"
    DEFAULT_COMPILER_WORKDIR = "/tmp/nxd_models"  # The real default, which programs name. Ours is none.
    DEFAULT_WORLD_SIZE = 1


class ModelParamInfo(NamedTuple):
    param_name: str
    is_positional: bool  # It has no default.


class ProvidedArgInfo(NamedTuple):
    param_name: str
    is_positional: bool
    tensor: Tensor


@dataclass(frozen=True, eq=False)
class TracedGraph:
    """Stands for a trace's `HloModuleProto` and for its metaneff."""

    captured: Capture
    degree: int

    def SerializeToString(self) -> bytes:
        return hlo.write(self.captured.program.graph)


@dataclass(frozen=True)
class TraceArtifacts:
    hlo: TracedGraph
    provided_args: list[ProvidedArgInfo]
    model_params: list[ModelParamInfo]

    @property
    def metaneff(self) -> TracedGraph:
        return self.hlo

    @property
    def weight_name_to_idx(self) -> dict[str, int]:
        parameters = enumerate(self.hlo.captured.program.parameters)
        return {each.label: index for index, each in parameters if each.role is Role.SEPARATED}


@dataclass
class CompilationArtifacts:
    source: TracedGraph
    artifact: Artifact = field(repr=False)
    folder: Path | None

    @cached_property
    def neff_filepath(self) -> str:
        """Without a work folder, this is a temporary file, which lasts as long as the object."""
        if self.folder:
            return str(self.folder / ModelBuilderConstants.NEFF_FILE)
        self._temporary = tempfile.TemporaryDirectory()
        with atomic_write(path := Path(self._temporary.name, ModelBuilderConstants.NEFF_FILE)) as file:
            file.write(self.artifact.data)
        return str(path)

    def get_neff_bytes(self) -> bytes:
        return bytes(self.artifact.data[:])


def _signature(model: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(model.forward if isinstance(model, nn.Module) else model)


def _bound(model: Callable[..., Any], args: Any, kwargs: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
    """Name the example inputs, in the order of the model's parameters."""
    signature = _signature(model)
    if any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in signature.parameters.values()):
        raise DeviceValueError(
            "The model takes *args or **kwargs", cause="ModelBuilder routes a call by its parameters' names"
        )
    try:
        given = signature.bind(
            *((args,) if isinstance(args, Tensor) else args or ()), **kwargs or {}
        ).arguments
    except TypeError as error:
        raise DeviceValueError("The example inputs do not fit the model", cause=str(error)) from None
    if not given or not all(isinstance(x, Tensor) for x in given.values()):
        raise DeviceValueError("Invalid example inputs", cause="there must be at least one, and all tensors")
    return dict(given)


@contextmanager
def _running(model: Callable[..., Any], forward: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Yield what runs `forward`. For a module that is the module, so that its weights keep their names."""
    if not isinstance(model, nn.Module):
        yield forward
        return
    own = {name: value for name, value in vars(model).items() if name == "forward"}
    vars(model)["forward"] = forward
    try:
        yield model
    finally:
        del vars(model)["forward"]
        vars(model).update(own)


def _capture(model: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Capture:
    """Capture `(outputs, *buffers)`. A buffer to which the model assigns becomes state on the device."""
    is_module = isinstance(model, nn.Module)
    function = model.forward if isinstance(model, nn.Module) else model
    modules = model.modules() if isinstance(model, nn.Module) else ()
    slots = [(module._buffers, name) for module in modules for name in module._buffers]
    assigned: list[int] = []

    def forward(*tensors: Tensor) -> tuple[Any, ...]:
        before = [held[name] for held, name in slots]
        try:
            outputs = function(**dict(zip(inputs, tensors, strict=True)))
            after = [held[name] for held, name in slots]
        finally:
            for (held, name), buffer in zip(slots, before, strict=True):
                held[name] = buffer
        assigned[:] = [i for i, buffer in enumerate(before) if after[i] is not buffer]
        return outputs, *(after[i] for i in assigned)

    with _running(model, forward) as captured_callable:
        arguments = captured_callable, tuple(inputs.values()), default_options()
        captured = capture(*arguments, separate_weights=is_module)
        if not assigned:
            return captured
        first = len(list(structure.tensors_of(captured.outputs[0])))
        aliases: dict[Any, int] = {slots[i][0][slots[i][1]]: first + n for n, i in enumerate(assigned)}
        return capture(*arguments, aliases, separate_weights=True)


def trace(
    model: Callable[..., Any],
    args: Tensor | Sequence[Tensor] | None = None,
    kwargs: Mapping[str, Tensor] | None = None,
    spmd: bool = True,
    preserve_parameters: bool = True,
) -> TraceArtifacts:
    """Record a bucket for inputs of these shapes. The model's buffers always keep their values."""
    if not spmd:
        raise DeviceValueError("spmd=False is not supported", cause="all ranks run one graph")
    install()
    inputs, found = _bound(model, args, kwargs), grid.find()
    degree = found.tensor.size() if found else 1
    with grid.recording_as(0, degree), sharing_one_graph():
        graph = TracedGraph(_capture(model, inputs), degree)
    is_required = {name: x.default is x.empty for name, x in _signature(model).parameters.items()}
    given = [ProvidedArgInfo(name, is_required[name], x) for name, x in inputs.items()]
    return TraceArtifacts(graph, given, [ModelParamInfo(*each) for each in is_required.items()])


def compile(
    hlo_module: TracedGraph,
    metaneff: Any,
    compiler_workdir: FilePath | None = None,
    compiler_args: str | None = None,
    key: str | None = None,
) -> CompilationArtifacts:
    """Compile a trace. `compiler_args` replaces the default flags."""
    if not isinstance(hlo_module, TracedGraph) or metaneff is not hlo_module:
        raise DeviceValueError("Nothing to compile", cause="pass the hlo and the metaneff of one trace")
    key, now = key or "model", datetime.now(UTC).strftime("%Y-%m-%dT%H-%M-%S.%fZ")
    return compiled(
        hlo_module, compiler_args, key, Path(compiler_workdir, key, now) if compiler_workdir else None
    )


def compiled(graph: TracedGraph, given: str | None, key: str, folder: Path | None) -> CompilationArtifacts:
    chosen = default_options(words := flags.split(_DEFAULT_FLAGS if given is None else given))
    span.check_degree(graph.degree, chosen.target, chosen.lnc_size)
    folder = folder and workdir.create(folder)
    artifact = pipeline.compile_captured(graph.captured, chosen, words, folder, key)
    return CompilationArtifacts(graph, artifact, folder)
