"""`torch_neuronx.compiler`: compile an FX graph to StableHLO and to a NEFF, without `torch.compile`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

from localneuron.compiler.errors import CompileError
from localneuron.compiler.program import Program
from localneuron.errors import InputError
from localneuron.frontends.torch import private
from localneuron.frontends.torch.dtypes import TORCH_DTYPES
from localneuron.frontends.torch.native.compile import fx_lowering, neffs
from localneuron.frontends.torch.native.compile.errors import NEFFCompilationError
from localneuron.frontends.torch.native.compile.neffs import CompileOptions
from localneuron.graph import mlir, ops, printer, reader
from localneuron.graph.ir import Node


@dataclass
class TensorSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass
class InputOutputAlias:
    """An output of the NEFF that is written into one of its inputs."""

    input_index: int
    output_index: int


@dataclass
class IOSpec:
    """A NEFF's inputs and outputs, in order."""

    inputs: list[TensorSpec] = field(default_factory=list)
    outputs: list[TensorSpec] = field(default_factory=list)
    aliases: list[InputOutputAlias] = field(default_factory=list)


@dataclass
class CompilationArtifact:
    """A graph as portable StableHLO and, once it is compiled, its NEFF with its key in the cache."""

    io_spec: IOSpec
    cache_key: str | None = None
    target: str | None = None
    stablehlo: bytes | None = None
    neff: bytes | None = None
    has_collectives: bool = False
    pass_mutations: list[Any] = field(default_factory=list)


def get_neuron_decompositions() -> dict[Any, Any]:
    """Return the decompositions to trace with. None are needed, since lowering decomposes operators."""
    return {}


def _specs(nodes: Sequence[Node]) -> list[TensorSpec]:
    return [TensorSpec(node.shape, TORCH_DTYPES[node.dtype]) for node in nodes]


def _with_examples(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    """Return the graph as ATen operators with example values, which `torch.export`'s already is."""
    placeholders = module.graph.find_nodes(op="placeholder")
    if all("val" in node.meta for node in placeholders):
        return module
    examples = list(inputs) or [node.meta.get("example_value") for node in placeholders]
    if len(examples) != len(placeholders) or any(x is None for x in examples):
        raise InputError(
            "The shapes of the graph's inputs are unknown",
            cause=f"it has {len(placeholders)} inputs without example values, and {len(inputs)} were given",
            fix="Trace it with torch.export or AOTAutograd.",
        )
    with preserve_node_meta():
        run = fx.Interpreter(module).run
        return make_fx(lambda *args: run(*args), tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)


def fx_to_stablehlo(
    gm: fx.GraphModule, example_inputs: Sequence[Any], options: CompileOptions | None = None
) -> CompilationArtifact:
    """Lower a graph. Inputs and outputs keep their order, and updated inputs follow the outputs."""
    module = _with_examples(gm, example_inputs)
    if (symbolic := fx_lowering.first_symbolic(module.graph)) is not None:
        cause = f"{symbolic.name} has a size or a value that is symbolic"
        raise fx_lowering.SYMBOLIC.error("Unbounded dynamism is disabled", cause=cause)
    try:
        with private.plain_dispatch():
            program = fx_lowering.lower_as_written(module)
    except CompileError as error:
        raise NEFFCompilationError.of(error) from None
    graph = program.graph
    aliases = [InputOutputAlias(position, output) for output, position in program.aliases.items()]
    return CompilationArtifact(
        IOSpec(_specs(graph.inputs), _specs(graph.outputs), aliases),
        target=options.target if options else None,
        stablehlo=mlir.to_portable(printer.to_text(graph)),
        has_collectives=any(node.op in ops.COLLECTIVES for node in graph.nodes),
    )


def stablehlo_to_neff(
    artifact: CompilationArtifact, options: CompileOptions | None = None
) -> CompilationArtifact:
    """Compile what `fx_to_stablehlo` gave, and return it with its `cache_key` and its `neff`."""
    if not artifact.stablehlo:
        raise InputError("The artifact has no StableHLO to compile", cause="its stablehlo is empty")
    options = options or CompileOptions(target=artifact.target)
    aliases = {alias.output_index: alias.input_index for alias in artifact.io_spec.aliases}
    program = Program.of(reader.read(mlir.parse_portable(artifact.stablehlo)), aliases)
    neff = neffs.compiled(options.model_name, program, options)
    artifact.cache_key, artifact.target = neff.key, options.target
    artifact.neff = bytes(neff.compiled.artifact.data)
    return artifact


def fx_to_neff(
    gm: fx.GraphModule, options: CompileOptions | None = None, *, pre_processing_analysis_info: Any = None
) -> CompilationArtifact:
    """Compile a graph whose nodes have example values. Lowering finds its aliases, and needs no analysis."""
    return stablehlo_to_neff(fx_to_stablehlo(gm, (), options), options)
