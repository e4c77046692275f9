"""Read frozen GraphDefs and SavedModels, which may be damaged."""

import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from localneuron.compiler.errors import GraphError
from localneuron.compiler.inf1 import flags
from localneuron.compiler.program import Program
from localneuron.errors import InputError
from localneuron.files import atomic_update
from localneuron.frontends.tensorflow import neuron_op, placement
from localneuron.frontends.tensorflow.frozen import (
    FrozenGraph,
    all_nodes,
    from_function,
    from_graph_def,
    functions_of,
    node_of,
    unfed_placeholders,
)
from localneuron.frontends.tensorflow.placement import LoweringError, Subgraph, lower
from localneuron.frontends.tensorflow.private import DecodeError, GraphDef, NodeDef, SavedModel, tf
from localneuron.graph import hlo
from localneuron.graph.types import NUMPY_TYPES, TensorType

MAX_UNSTORED_BYTES = 2**30  # A constant that repeats one value takes no room in its file.
_SAVED_MODEL = "saved_model.pb"
_READ_ERRORS = DecodeError, ValueError, TypeError, LookupError, OverflowError, OSError, tf.errors.OpError


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _READ_ERRORS as error:
        raise InputError(
            f"Cannot read {path}",
            cause=str(error).strip().partition("\n")[0][:500] or type(error).__name__,
            fix="Name a SavedModel's folder, or for neuron-cc a frozen GraphDef. Or export it again.",
        ) from None


def _parsed(message: Any, path: Path) -> Any:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    if path.stat().st_size > hlo.MAX_BYTES:
        raise ValueError("a protobuf holds less than 2 GiB")
    return message.FromString(path.read_bytes())


def _nbytes(shape: Any, dtype: int) -> int:
    sizes = [dim.size for dim in shape.dim]
    return math.prod(max(size, 1) for size in sizes) * (tf.as_dtype(dtype).size or 1)


def _check_constants(graph_def: GraphDef, stored: int) -> None:
    if not graph_def.node:
        raise ValueError("it holds no graph")
    declared = 0
    for node in all_nodes(graph_def):
        for tensor in (value.tensor for value in node.attr.values() if value.HasField("tensor")):
            declared += _nbytes(tensor.tensor_shape, tensor.dtype)
            if (
                declared > stored + MAX_UNSTORED_BYTES
                or not tf.TensorShape(tensor.tensor_shape).is_fully_defined()
            ):
                raise ValueError(f"the constant {node.name!r} has a shape that the file cannot fill")


def read_saved_model(folder: Path) -> SavedModel:
    with reading(folder):
        saved = _parsed(SavedModel, folder / _SAVED_MODEL)
        if not saved.meta_graphs:
            raise ValueError("it holds no graph")
        stored = sum(file.stat().st_size for file in folder.glob("variables/*"))
        for meta in saved.meta_graphs:
            _check_constants(meta.graph_def, (folder / _SAVED_MODEL).stat().st_size)
            variables = [x.variable for x in meta.object_graph_def.nodes if x.HasField("variable")]
            numbers = (x for x in variables if x.dtype != tf.string.as_datatype_enum)
            if (declared := sum(_nbytes(x.shape, x.dtype) for x in numbers)) > stored:
                raise ValueError(f"its variables take {declared} bytes, and their files hold {stored}")
        return saved


def inference_nodes(saved: SavedModel) -> list[NodeDef]:
    """The nodes that the signatures need, with the bodies of the functions that they call."""
    meta = saved.meta_graphs[0]
    named = {node.name: node for node in meta.graph_def.node}
    signatures = (each for key, each in meta.signature_def.items() if not key.startswith("__"))
    pending = [node_of(tensor.name) for each in signatures for tensor in each.outputs.values()]
    needed = set[str]()
    while pending:
        if (name := pending.pop()) in named and name not in needed:
            needed.add(name)
            pending += (node_of(x.lstrip("^")) for x in named[name].input)
    nodes = [node for name, node in named.items() if name in needed or not needed]
    bodies = {body.signature.name: body for body in meta.graph_def.library.function}
    for node in nodes:  # The list grows as the loop runs.
        for called in (function.name for function in functions_of(node)):
            nodes += bodies.pop(called).node_def if called in bodies else ()
    return nodes


def replicate(folder: Path, count: int, destination: Path) -> None:
    saved = read_saved_model(folder)
    neuron_op.replicate([n for meta in saved.meta_graphs for n in all_nodes(meta.graph_def)], count)
    check_destination(folder, destination)
    with new_folder(destination) as new:
        shutil.copytree(folder, new, ignore=shutil.ignore_patterns(_SAVED_MODEL, "fingerprint.pb"))
        (new / _SAVED_MODEL).write_bytes(saved.SerializeToString())


def check_destination(folder: Path, destination: Path) -> None:
    """Raise unless a model that is made from `folder` can be saved as `destination`."""
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(
            f"{destination} already exists", cause="it would be overwritten", fix="Name another."
        )
    if destination.resolve().is_relative_to(folder.resolve()):
        raise InputError(
            f"{destination} is inside {folder}", cause="that is the original", fix="Name another."
        )


@contextmanager
def new_folder(destination: Path) -> Iterator[Path]:
    """Yield a path for a folder, which becomes `destination` if the block succeeds."""
    with atomic_update(destination.parent) as new:
        yield new / destination.name


def key_of(name: str, tensors: Mapping[str, Any]) -> str:
    """The key in a signature's `tensors` of the one that has this key or name."""
    for key, tensor in tensors.items():
        if name in (key, f"{key}:0", tensor.name, node_of(tensor.name)):
            return key
    raise ValueError(f"its signature has no {name!r}, but {', '.join(sorted(tensors))}")


def _from_saved_model(folder: Path, specs: Mapping[str, Any], outputs: Sequence[str]) -> FrozenGraph:
    """Freeze the serving signature. A tensor is named by its own name or by its key in the signature."""
    definitions = read_saved_model(folder).meta_graphs[0].signature_def
    if (signature := definitions.get(tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY)) is None:
        raise ValueError("it has no serving_default signature")

    fed = [key_of(x, signature.inputs) for x in specs]
    wanted = [key_of(x, signature.outputs) for x in outputs]
    key = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
    return freeze_signature(folder, None, key, dict(zip(fed, specs.values(), strict=True)), wanted)


def freeze_signature(
    folder: Path, tags: list[str] | None, key: str, specs: Mapping[str, Any], outputs: Sequence[str]
) -> FrozenGraph:
    """Freeze a signature as a function of the inputs in `specs`. Tensors are named by their keys."""
    loaded = tf.saved_model.load(str(folder), tags)

    def call(*tensors: Any) -> list[Any]:
        results = loaded.signatures[key](**dict(zip(specs, tensors, strict=True)))
        return [results[name] for name in outputs]

    return from_function(tf.function(call, autograph=False).get_concrete_function(*specs.values()))


def _read(path: Path, specs: Mapping[str, Any], outputs: Sequence[str]) -> FrozenGraph:
    with reading(path):
        if path.is_dir():
            return _from_saved_model(path, specs, outputs)
        graph_def = _parsed(GraphDef, path)
        _check_constants(graph_def, path.stat().st_size)
        frozen = from_graph_def(graph_def, {name.removesuffix(":0"): x for name, x in specs.items()}, outputs)
        if unfed := unfed_placeholders(frozen):
            raise ValueError(f"--io-config does not describe its input {unfed[0]!r}")
        return frozen


def program_of(path: str, inputs: Mapping[str, TensorType], outputs: Sequence[str]) -> Program:
    """Read the model for `neuron-cc compile --framework TENSORFLOW`, which leaves nothing to the CPU."""
    specs = {name: tf.TensorSpec(type.shape, NUMPY_TYPES[type.dtype]) for name, type in inputs.items()}
    try:
        frozen = _read(Path(path), specs, outputs)
    except InputError as error:
        raise GraphError(error.text, cause=error.cause, fix=error.fix).of_inf1() from None
    names = [name for name in frozen.nodes if f"{name}:0" not in frozen.inputs]
    if not (unsupported := placement.unsupported_nodes(frozen, placement.INF1_OPERATORS)):
        try:
            return lower(frozen, Subgraph(names, frozen.inputs, frozen.outputs), flags.parse())
        except LoweringError as error:
            suspects = [name for name in names if placement.is_operation(frozen.nodes[name])]
            unsupported = placement.find_unlowerable(frozen, suspects, flags.parse()) or dict.fromkeys(
                names, str(error)
            )
    raise GraphError(
        f"Unsupported operators: {', '.join(sorted({frozen.nodes[name].op for name in unsupported}))}",
        cause=f"these nodes cannot be compiled:{placement.listing(frozen, unsupported)}",
        fix="Cut them off with --io-config, or let tensorflow.neuron.trace leave them on the CPU.",
    ).of_inf1()
