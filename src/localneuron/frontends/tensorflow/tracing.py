"""`trace`, `analyze_model` and `auto_multicore`, whose options all come from `NEURON_CC_FLAGS`."""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from localneuron import differences, events, settings
from localneuron.compiler import flags, workdir
from localneuron.compiler.cache.options import separate
from localneuron.compiler.flags import Options
from localneuron.compiler.inf1 import flags as inf1_flags
from localneuron.compiler.program import Program
from localneuron.device.artifact import Artifact
from localneuron.errors import DeviceError, DeviceValueError, warn
from localneuron.frontends.common import compile_neff, options_from
from localneuron.frontends.tensorflow import neuron_op, placement
from localneuron.frontends.tensorflow.frozen import FrozenGraph, from_function
from localneuron.frontends.tensorflow.model import AwsNeuronModel, Forward, concrete_function, tensors_in
from localneuron.frontends.tensorflow.placement import Chooser, Overrides, Subgraph, is_operation
from localneuron.frontends.tensorflow.private import tf
from localneuron.simulations import current_events
from localneuron.targets.chips import GiB
from localneuron.targets.instances import INSTANCE_TYPES

LARGE_GRAPH = differences.Refusal(
    "Without `--extract-weights`, a model's weights must take less than 2 GiB.",
    "manual",
    raises=DeviceValueError,
)
CANNOT_EXTRACT = differences.Refusal(
    "`--extract-weights` needs one NEFF of a fixed batch size on one core, with less than 16 GiB of weights "
    "(4 GiB on Inf1).",
    "manual",
    raises=DeviceValueError,
)


class TraceOptions(NamedTuple):
    compiler: Options
    words: list[str]  # The compiler's.
    workdir: str | None
    dynamic_batch_size: bool
    extracts_weights: bool


def _current_options(for_inf1: bool) -> TraceOptions:
    parser = (inf1_flags if for_inf1 else flags).Parser(allow_abbrev=False, add_help=False)
    parser.add_argument("--workdir")
    parser.add_argument("--dynamic-batch-size", action="store_true")
    names = [
        name
        for name, row in INSTANCE_TYPES.items()
        if row.chip.uses_neuron_cc == for_inf1 and row.target in (None, row.chip.targets[0])
    ]
    parser.add_argument("--extract-weights", choices=names)
    given, words = parser.parse_known_args(separate(settings.CC_FLAGS.get())[1])
    if for_inf1:
        compiler = inf1_flags.parse(words)
    else:
        target = given.extract_weights and INSTANCE_TYPES[given.extract_weights].target
        compiler = options_from([f"--target={target}", *words] if target else words)
    if given.extract_weights and (given.dynamic_batch_size or compiler.pipeline_cores > 1):
        raise _cannot_extract("it does not work with --dynamic-batch-size or --neuroncore-pipeline-cores")
    return TraceOptions(compiler, words, given.workdir, given.dynamic_batch_size, bool(given.extract_weights))


def _cannot_extract(cause: str) -> DeviceError:
    return CANNOT_EXTRACT.error("--extract-weights cannot be used here", cause=cause)


def _check_size(options: TraceOptions, weight_bytes: int, subgraphs: int = 1) -> None:
    size = f"the weights take {weight_bytes / GiB:.2f} GiB"
    if not options.extracts_weights and weight_bytes >= 2 * GiB:
        raise LARGE_GRAPH.error(
            "Message tensorflow.GraphDef exceeds maximum protobuf size of 2GB",
            cause=f"{size}, and a traced model holds them in its graph",
            fix="Add --extract-weights INSTANCE_TYPE to NEURON_CC_FLAGS.",
        )
    limit = 4 if options.compiler.uses_neuron_cc else 16
    if options.extracts_weights and weight_bytes >= limit * GiB:
        raise _cannot_extract(f"{size}, and its limit is {limit}")
    if options.extracts_weights and subgraphs > 1:
        raise _cannot_extract(f"it needs a model of one NEFF, and this one has {subgraphs}")


differences.Matched(
    "`trace` leaves on the CPU what cannot be compiled, and `on_neuron_ratio` tells the rest.", "manual"
)
differences.Matched(
    "`on_neuron_ratio` and `analyze_model` count neither constants nor known shapes.", "inferred"
)
differences.Harmless("A warning names each node that is left on the CPU, and why.")

Function = Callable[..., Any]


def _specs(examples: Any) -> Any:
    return tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), examples)


def _trace(func: Function, example_inputs: Any, chooser: Chooser | None, for_inf1: bool) -> AwsNeuronModel:
    chosen, examples = _current_options(for_inf1), tensors_in(example_inputs)
    function = concrete_function(func, _specs(examples))
    _check_size(chosen, sum(x.shape.num_elements() * x.dtype.size for x in function.variables))
    frozen = from_function(function)
    name = getattr(func, "name", None) or getattr(func, "__name__", type(func).__name__)
    values = dict(zip(frozen.inputs, tf.nest.flatten(examples), strict=True))
    compiled = compile_graph(frozen, str(name), chosen, values, chooser)
    forward = Forward(
        frozen, _specs(examples), function.structured_outputs, compiled.batch, compiled.artifacts
    )
    return AwsNeuronModel(forward, compiled.on_neuron_ratio)


class CompiledGraph(NamedTuple):
    artifacts: list[Artifact]
    batch: int | None  # The compiled batch size, if the model takes any.
    operations: int
    on_device: int

    @property
    def on_neuron_ratio(self) -> float:
        return self.on_device / max(self.operations, 1)


def compile_graph(
    frozen: FrozenGraph,
    name: str,
    chosen: TraceOptions,
    values: Mapping[str, Any],
    chooser: Chooser | None = None,
    overrides: Overrides = placement.NO_OVERRIDES,
) -> CompiledGraph:
    """Replace what can run on a core with NeuronOps, in place. `values` are examples of the inputs."""
    batch = _batch_size(frozen) if chosen.dynamic_batch_size else None
    subgraphs, unsupported = placement.place(frozen, chosen.compiler, chooser, overrides=overrides)
    _check_size(chosen, 0, len(subgraphs))
    _report_cpu_nodes(frozen, unsupported)
    operations = {name for name, node in frozen.nodes.items() if is_operation(node)}
    on_device = operations.intersection(name for subgraph, _ in subgraphs for name in subgraph.names)
    artifacts = [_compile(name, index, *each, chosen, values) for index, each in enumerate(subgraphs)]
    _replace(frozen, [subgraph for subgraph, _ in subgraphs], artifacts)
    return CompiledGraph(artifacts, batch, len(operations), len(on_device))


def _batch_size(frozen: FrozenGraph) -> int:
    shapes = [frozen.specs[x].shape for x in frozen.inputs + frozen.outputs]
    sizes = {shape[0] if shape.rank and shape.is_fully_defined() else 0 for shape in shapes}
    if len(sizes) > 1 or 0 in sizes:
        raise DeviceValueError(
            "--dynamic-batch-size needs one batch size in dimension 0 of every input and output",
            cause=f"their shapes are {', '.join(map(str, shapes))}",
            fix="Reduce over the batch outside the traced model.",
        )
    return sizes.pop()


def _report_cpu_nodes(frozen: FrozenGraph, unsupported: Mapping[str, str]) -> None:
    if not unsupported:
        return
    for name in unsupported:
        current_events().record(events.Fallback(frozen.nodes[name].op, frozen.source_of(name)))
    warn(
        f"{len(unsupported)} of the model's operators will run on the CPU",
        cause=f"they cannot be compiled:{placement.listing(frozen, unsupported)}",
        fix="Each move between a core and the CPU costs time, so keep them at the model's ends.",
        topic="fallback",
    )


def _compile(
    name: str,
    index: int,
    subgraph: Subgraph,
    program: Program,
    chosen: TraceOptions,
    values: Mapping[str, Any],
) -> Artifact:
    folder = workdir.create(Path(chosen.workdir, f"neuron_op_{index}")) if chosen.workdir else None
    artifact = compile_neff(
        program, chosen.compiler, chosen.words, folder, workdir.neff_name(chosen.compiler)
    )

    def example() -> list[Any]:
        if not all(x in values for x in subgraph.inputs):
            return []
        return [*(np.asarray(values[x]) for x in subgraph.inputs), *program.weights.values()]

    current_events().record(
        events.Built(f"{name}.{index}" if index else name, artifact, program, example=example)
    )
    return artifact


def _replace(frozen: FrozenGraph, subgraphs: list[Subgraph], artifacts: list[Artifact]) -> None:
    """Replace each subgraph with a NeuronOp."""
    replacement = {}
    for index, (subgraph, artifact) in enumerate(zip(subgraphs, artifacts, strict=True)):
        uuid, nodes = artifact.neff.header.uuid.hex(), map(frozen.nodes.__getitem__, subgraph.names)
        types = {node.name: node.op for node in nodes if is_operation(node)}
        name = f"neuron_op_{index}_{uuid[:16]}"
        description = neuron_op.Description(name, uuid, artifact.compiled.pipeline_cores, types)
        inputs = {x: frozen.specs[x] for x in subgraph.inputs}
        results = [frozen.specs[x] for x in subgraph.outputs]
        _, neff, _ = added = neuron_op.nodes_for(description, len(artifact.data), inputs, results)
        frozen.nodes |= {node.name: node for node in added}
        frozen.weights[neff.name] = np.frombuffer(artifact.data, np.uint8)
        for position, tensor in enumerate(subgraph.outputs):
            replacement[tensor] = f"{name}:{position}"
            frozen.specs[replacement[tensor]] = frozen.specs[tensor]
    frozen.rewire(replacement)
    frozen.prune()


def trace(
    func: Function, example_inputs: Any, subgraph_builder_function: Chooser | None = None
) -> AwsNeuronModel:
    """Compile a Keras model or a function for Inf2 or Trn1. Flags come from `NEURON_CC_FLAGS`.

    Args:
        func: What is traced. Its variables become constants.
        example_inputs: A tensor or a list is one argument, and a tuple or a dict is unpacked.
        subgraph_builder_function: Says of each `NodeDef` whether to place it on a core. By default, those
            that can be compiled are. The rest run on the CPU.
    """
    return _trace(func, example_inputs, subgraph_builder_function, for_inf1=False)


def trace_for_inf1(
    func: Function, example_inputs: Any, subgraph_builder_function: Chooser | None = None
) -> AwsNeuronModel:
    """As `tensorflow_neuronx.trace`, with the flags, the operators and the casts of `neuron-cc`."""
    return _trace(func, example_inputs, subgraph_builder_function, for_inf1=True)


def _analyze(func: Function, example_inputs: Any, for_inf1: bool) -> dict[str, Any]:
    frozen = from_function(concrete_function(func, _specs(tensors_in(example_inputs))))
    unsupported = placement.place(frozen, _current_options(for_inf1).compiler, keep_all=True).unsupported
    operations = [node for node in frozen.nodes.values() if is_operation(node)]
    supported = {node.op for node in operations if node.name not in unsupported}
    total, count = len(operations), len(operations) - len(unsupported)
    percent = 100 * count / total if total else 100.0
    print("The following operations are supported by Neuron in this model:", *sorted(supported), sep="\n")
    if unsupported:
        print(f"The following operations are not:{placement.listing(frozen, unsupported)}")
    print(f"{percent:.2f}% of all operations ({count} of {total}) are supported")
    return {
        "percent_supported": percent,
        "supported_count": count,
        "total_count": total,
        "supported_operators": supported,
        "unsupported_operators": sorted({frozen.nodes[name].op for name in unsupported}),
        "operators": sorted({node.op for node in operations}),
        "operator_count": dict(Counter(node.op for node in operations)),
    }


def analyze_model(func: Function, example_inputs: Any) -> dict[str, Any]:
    """Print and return which of a model's operators `trace` can place on a core."""
    return _analyze(func, example_inputs, for_inf1=False)


def analyze_for_inf1(func: Function, example_inputs: Any) -> dict[str, Any]:
    """As `tensorflow_neuronx.analyze_model`, with the operators of `neuron-cc`."""
    return _analyze(func, example_inputs, for_inf1=True)


def auto_multicore(func: Function, example_inputs: Any, num_cores: int = 1) -> AwsNeuronModel:
    """A copy of a traced or reloaded model that is loaded on `num_cores` cores, which take calls in turn."""
    examples = tensors_in(example_inputs)
    # The model itself knows which batch sizes it takes.
    specs = tf.nest.map_structure(
        lambda x: tf.TensorSpec([None, *x.shape[1:]][: x.shape.rank], x.dtype), examples
    )
    function = concrete_function(func, specs)
    frozen = from_function(function)
    bodies = (node for body in frozen.library.function for node in body.node_def)
    neuron_op.replicate([*frozen.nodes.values(), *bodies], num_cores)
    forward = Forward(frozen, specs, function.structured_outputs, None, kept=None)
    return AwsNeuronModel(forward, getattr(func, "on_neuron_ratio", float("nan")))
