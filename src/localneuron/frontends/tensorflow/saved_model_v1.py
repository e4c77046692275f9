"""`tensorflow.neuron.saved_model`, the interface of TensorFlow 1. It compiles a SavedModel for Inf1."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from localneuron import differences
from localneuron.compiler.inf1 import flags
from localneuron.errors import DeviceValueError
from localneuron.frontends.tensorflow import files, private, tracing
from localneuron.frontends.tensorflow.frozen import (
    LOOKUP_TABLE,
    FrozenGraph,
    all_nodes,
    from_graph_def,
    node_of,
    unfed_placeholders,
)
from localneuron.frontends.tensorflow.model import Forward
from localneuron.frontends.tensorflow.placement import Overrides
from localneuron.frontends.tensorflow.private import tf

_OLD_CONTROL_FLOW = differences.NotBuilt(
    "Compiling a SavedModel with TensorFlow 1's own loops and branches, of `Switch` and `Merge` nodes",
    "They depend on control edges, which partitioning drops.",
)
_PROFILE = differences.NotBuilt(
    "`tensorflow.neuron.saved_model.profile`",
    "It reads the timeline of TensorFlow 1's `NeuronOp`. Use `neuron-profile`.",
)

v1 = tf.compat.v1
_SCOPE = "neuron_graph"


def compile(
    model_dir: str | Path,
    new_model_dir: str | Path,
    batch_size: int = 1,
    model_shape_feed_dict: Mapping[str, Sequence[int]] | None = None,
    model_feed_dict: Mapping[str, Any] | None = None,
    tags: Iterable[str] | None = None,
    signature_def_key: str | None = None,
    minimum_segment_size: int | None = None,
    no_fuse_ops: Iterable[str] | None = None,
    compiler_args: Sequence[str] | None = None,
    compiler_workdir: str | None = None,
    *,
    dynamic_batch_size: bool = False,
    force_fuse_ops: Iterable[str] | None = None,
) -> dict[str, float]:
    """Compile one signature of a SavedModel, and save it with the same tags, keys and tensor names.

    Args:
        batch_size: The size of dimension 0, where the model leaves it open.
        model_shape_feed_dict: Shapes, by an input's tensor name or its key in the signature.
        model_feed_dict: Example values, by the same names. Their shapes are used.
        minimum_segment_size: A subgraph of fewer operations stays on the CPU.
        no_fuse_ops: The names of nodes that stay on the CPU.
        force_fuse_ops: The names of nodes to compile although `neuron-cc` does not list their operator.

    Returns:
        `OnNeuronRatio`, the share of the operations that run on a core.
    """
    folder, destination, words = Path(model_dir), Path(new_model_dir), list(map(str, compiler_args or ()))
    options = tracing.TraceOptions(flags.parse(words), words, compiler_workdir, dynamic_batch_size, False)
    overrides = Overrides(frozenset(no_fuse_ops or ()), frozenset(force_fuse_ops or ()), minimum_segment_size)
    meta = _meta_graph(folder, tags)
    files.check_destination(folder, destination)
    key = _signature_key(meta, signature_def_key)
    signature, examples = meta.signature_def[key], model_feed_dict or {}
    shapes = {**{name: np.shape(x) for name, x in examples.items()}, **(model_shape_feed_dict or {})}
    specs = _input_specs(signature.inputs, shapes, batch_size)
    # A caller in graph mode, as every TensorFlow 1 script is, must not get our nodes in its graph.
    with files.reading(folder), private.eager_mode():
        frozen = (_freeze_function if meta.object_graph_def.nodes else _freeze_graph)(
            folder, meta, key, specs
        )
    given = {_key_of(name, signature.inputs): x for name, x in examples.items()}
    values = {
        tensor: np.asarray(given[name], spec.dtype.as_numpy_dtype)
        for tensor, (name, spec) in zip(frozen.inputs, specs.items(), strict=True)
        if name in given and spec.shape == np.shape(given[name])
    }
    with private.eager_mode():
        compiled = tracing.compile_graph(frozen, folder.name, options, values, overrides=overrides)
    with files.new_folder(destination) as new:
        _save(frozen, compiled.batch, specs, meta, key, new)
    v1.logging.info("Number of operations in TensorFlow session: %d", len(meta.graph_def.node))
    v1.logging.info("Number of operations after tf.neuron optimizations: %d", compiled.operations)
    v1.logging.info("Number of operations placed on Neuron runtime: %d", compiled.on_device)
    return {"OnNeuronRatio": compiled.on_neuron_ratio}


def simple_save(
    session: Any,
    export_dir: str | Path,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    legacy_init_op: Any = None,
    batch_size: int = 1,
    **options: Any,
) -> dict[str, float]:
    """As TensorFlow's `simple_save`, but save the compiled model. `options` are those of `compile`."""
    with tempfile.TemporaryDirectory() as folder, session.graph.as_default():
        plain = Path(folder, Path(export_dir).name)
        v1.saved_model.simple_save(session, str(plain), inputs, outputs, legacy_init_op)
        return compile(plain, export_dir, batch_size, **options)


def profile(*args: Any, **kwargs: Any) -> NoReturn:
    raise _PROFILE.error(
        "tensorflow.neuron.saved_model.profile is not built",
        cause="it reads the timeline of TensorFlow 1's NeuronOp",
        fix="Run the script under neuron-profile inspect.",
    )


def _meta_graph(folder: Path, tags: Iterable[str] | None) -> Any:
    graphs = files.read_saved_model(folder).meta_graphs
    wanted = None if tags is None else set(tags.split(",") if isinstance(tags, str) else tags)
    for meta in graphs:
        if wanted in (None, set(meta.meta_info_def.tags)):
            return meta
    held = [list(meta.meta_info_def.tags) for meta in graphs]
    raise DeviceValueError(f"{folder} has no graph with the tags {tags}", cause=f"its graphs have {held}")


def _signature_key(meta: Any, asked: str | None) -> str:
    keys = sorted(key for key in meta.signature_def if not key.startswith("__"))
    default = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
    key = asked or (keys[0] if keys and default not in keys else default)
    if key not in keys:
        raise DeviceValueError(f"The model has no signature {key!r}", cause=f"it has {keys or 'none'}")
    return key


def _key_of(name: str, inputs: Mapping[str, Any]) -> str:
    try:
        return files.key_of(name, inputs)
    except ValueError as error:
        raise DeviceValueError(f"The model has no input {name!r}", cause=str(error)) from None


def _input_specs(inputs: Mapping[str, Any], shapes: Mapping[str, Any], batch_size: int) -> dict[str, Any]:
    """The fixed shape and the type of each input, by its key."""
    if not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise DeviceValueError(f"Invalid batch_size: {batch_size!r}", cause="it must be a positive integer")
    given, specs = {_key_of(name, inputs): shape for name, shape in shapes.items()}, {}
    for key, tensor in sorted(inputs.items()):
        declared = tf.TensorShape(tensor.tensor_shape)
        shape = tf.TensorShape(given.get(key, declared))
        if shape.rank and shape.as_list()[0] is None:
            shape = tf.TensorShape([batch_size]).concatenate(shape[1:])
        if not shape.is_fully_defined() or not declared.is_compatible_with(shape):
            raise DeviceValueError(
                f"Cannot compile the input {tensor.name} for the shape {shape}",
                cause=f"every size must be known, and fit the model's shape {declared}",
                fix="Give its shape in model_shape_feed_dict, or an example in model_feed_dict.",
            )
        specs[key] = tf.TensorSpec(shape, tensor.dtype)
    return specs


def _freeze_function(folder: Path, meta: Any, key: str, specs: Mapping[str, Any]) -> FrozenGraph:
    """Freeze a signature that TensorFlow 2 saved."""
    tags, outputs = list(meta.meta_info_def.tags), sorted(meta.signature_def[key].outputs)
    return files.freeze_signature(folder, tags, key, specs, outputs)


def _freeze_graph(folder: Path, meta: Any, key: str, specs: Mapping[str, Any]) -> FrozenGraph:
    """Freeze a signature that a session saved."""
    signature = meta.signature_def[key]
    outputs = [tensor.name for _, tensor in sorted(signature.outputs.items())]
    inputs = {signature.inputs[name].name.removesuffix(":0"): spec for name, spec in specs.items()}
    if absent := inputs.keys() - {node.name for node in meta.graph_def.node}:
        raise ValueError(f"its input {min(absent)!r} is not the first result of a node")
    with v1.Session(graph=tf.Graph()) as session, session.graph.as_default():
        v1.saved_model.load(session, list(meta.meta_info_def.tags), str(folder))
        ends = [*map(node_of, outputs), *inputs]
        graph_def = v1.graph_util.convert_variables_to_constants(session, session.graph.as_graph_def(), ends)
    for node in all_nodes(graph_def):
        node.attr.pop("_output_shapes", None)  # They would hide the sizes that are now known.
        if node.op in ("Switch", "RefSwitch", "Merge", "RefMerge"):
            raise _OLD_CONTROL_FLOW.error(
                "Compiling TensorFlow 1's own loops and branches is not built",
                cause=f"the node {node.name} belongs to one",
                fix="Build the graph after tf.compat.v1.enable_control_flow_v2(), and save it again.",
            )
        if "HashTable" in node.op:
            raise LOOKUP_TABLE.error(
                "Compiling a model that holds a lookup table is not built",
                cause=f"{node.name} is one",
                fix="Look the values up before the compiled model.",
            )
    frozen = from_graph_def(graph_def, inputs, outputs)
    if unfed := unfed_placeholders(frozen):
        raise ValueError(f"its signature leaves out the input {unfed[0]!r}")
    return frozen


def _save(
    frozen: FrozenGraph, batch: int | None, specs: Mapping[str, Any], meta: Any, key: str, folder: Path
) -> None:
    """Save a graph that a session can load, and whose inputs and outputs have the original's names."""
    signature, data = meta.signature_def[key], {}

    def fed(create: Any, initial_value: np.ndarray, **options: Any) -> Any:
        """Feed a variable's first value, which would else be saved in the graph too."""
        value = v1.placeholder(initial_value.dtype, initial_value.shape)
        data[value] = initial_value
        return create(initial_value=value, **options)

    with v1.Session(graph=tf.Graph()) as session, session.graph.as_default():
        with tf.name_scope(_SCOPE), tf.variable_creator_scope(fed):
            forward = Forward(frozen, list(specs.values()), frozen.outputs, batch, kept=None)
        inputs = {
            name: v1.placeholder(spec.dtype, spec.shape, node_of(signature.inputs[name].name))
            for name, spec in zip(specs, forward.specs, strict=True)
        }
        names = {name: tensor.name for name, tensor in sorted(signature.outputs.items())}
        with tf.name_scope(_SCOPE):
            results = dict(zip(names.values(), forward(list(inputs.values())), strict=True))
        results |= {x.name: x for x in inputs.values()}
        outputs = {name: _named(tensor, results) for name, tensor in names.items()}
        session.run(v1.global_variables_initializer(), data)
        described = v1.saved_model.predict_signature_def(inputs, outputs)
        described.method_name = signature.method_name
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, list(meta.meta_info_def.tags), {key: described})
        builder.save()


def _named(tensor: str, results: Mapping[str, Any]) -> Any:
    """Return the result `tensor` under that name, which may be any output of its node."""
    graph, node = v1.get_default_graph(), node_of(tensor)
    if graph.unique_name(node, mark_as_used=False) == node:
        count = 1 + max(int(name.partition(":")[2]) for name in results if node_of(name) == node)
        tf.identity_n([results.get(f"{node}:{i}", results[tensor]) for i in range(count)], node)
    return graph.get_tensor_by_name(tensor)
