"""The NeuronOp, the node that runs a NEFF.

It is a Python callback whose operands are a description, the NEFF's bytes and the inputs.
"""

import json
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from localneuron import differences
from localneuron.compiler.program import Role
from localneuron.device.artifact import Artifact
from localneuron.device.model import AUTOMATIC, Weights
from localneuron.errors import DeviceValueError, InputError
from localneuron.frontends.common import model_for
from localneuron.frontends.tensorflow import private
from localneuron.frontends.tensorflow.frozen import constant, placeholder
from localneuron.frontends.tensorflow.private import NodeDef, tf
from localneuron.graph.types import ELEMENT_TYPES, TensorType
from localneuron.host import xla
from localneuron.locks import fork_safe
from localneuron.simulations import current_simulation

differences.NotBuilt(
    "TensorFlow Serving", "It is not shipped, and cannot run a saved model, which calls back into Python."
)
differences.NotBuilt(
    "A SavedModel that the real SDK compiled",
    "It holds machine code for the chip. TensorFlow reports the unknown operator `NeuronOp`.",
)
differences.Harmless(
    "A saved model holds its NEFFs as variables, and its `NeuronOp`s as `EagerPyFunc` nodes.", "manual"
)
differences.Matched(
    "A model is loaded at its first call, on up to four cores, or on those of `auto_multicore`.", "manual"
)

FORMAT_VERSION = 1
_MARK = b'{"localneuron_neuron_op": '
_DEFAULT_REPLICAS = 4


class Description(NamedTuple):
    name: str
    uuid: str  # The NEFF's.
    pipeline_cores: int
    operations: dict[str, str]  # The type of each node that it stands for, by name.
    replicas: int | None = None

    def encode(self) -> bytes:
        return json.dumps({"localneuron_neuron_op": FORMAT_VERSION, **self._asdict()}).encode()

    @classmethod
    def decode(cls, text: bytes) -> "Description":
        try:
            fields = json.loads(text)
            version = fields.pop("localneuron_neuron_op")
            found = cls(**fields) if version == FORMAT_VERSION else None
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            version, found = FORMAT_VERSION, None
        match found:
            case (str(), str(), int(), dict(), int() | None):
                return found
        cause = f"it has format {version}, and this localneuron reads {FORMAT_VERSION}"
        raise InputError(
            "A NeuronOp of this model cannot be read",
            cause="its description is damaged" if version == FORMAT_VERSION else cause,
            fix="Trace the model again.",
        )


def nodes_for(
    description: Description, size: int, inputs: dict[str, Any], results: Sequence[Any]
) -> list[NodeDef]:
    """Make three nodes: the description, a placeholder for a NEFF of `size` bytes, and the operator.

    `inputs` and `results` hold tensor specs.
    """
    text = constant(f"{description.name}/description", description.encode(), tf.string)
    neff = placeholder(f"{description.name}/neff", tf.TensorSpec([size], tf.uint8))
    call = NodeDef(
        name=description.name, op="EagerPyFunc", input=[f"{text.name}:0", f"{neff.name}:0", *inputs]
    )
    types = [tf.string, tf.uint8, *(spec.dtype for spec in inputs.values())]
    call.attr["token"].s = private.TOKEN.encode()
    call.attr["Tin"].list.type[:] = [dtype.as_datatype_enum for dtype in types]
    call.attr["Tout"].list.type[:] = [spec.dtype.as_datatype_enum for spec in results]
    call.attr["_output_shapes"].list.shape.extend(spec.shape.as_proto() for spec in results)
    return [text, neff, call]


def is_neuron_op(node: NodeDef) -> bool:
    return node.op == "EagerPyFunc" and node.attr["token"].s == private.TOKEN.encode()


def descriptions_in(nodes: Iterable[NodeDef]) -> Iterator[tuple[Any, Description]]:
    """Yield each description, with the protobuf list of strings that holds it."""
    for strings in (node.attr["value"].tensor.string_val for node in nodes if node.op == "Const"):
        if len(strings) == 1 and strings[0].startswith(_MARK):
            yield strings, Description.decode(strings[0])


def replicate(nodes: Iterable[NodeDef], count: int) -> None:
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
        raise DeviceValueError(f"Invalid num_cores: {count!r}", cause="it must be an integer of 1 or more")
    found = list(descriptions_in(nodes))
    if not found:
        raise DeviceValueError(
            "The model has no NeuronOp to replicate", cause="it is not compiled", fix="Trace it first."
        )
    for strings, description in found:
        if description.pipeline_cores > 1:
            raise DeviceValueError(
                "Automatic replication needs a pipeline size of 1",
                cause=f"{description.name} spans {description.pipeline_cores} cores",
                fix="Trace it with --neuroncore-pipeline-cores=1.",
            )
        strings[0] = description._replace(replicas=int(count)).encode()


class _LoadedNeff:
    def __init__(self, description: Description, neff: np.ndarray) -> None:
        self._description, self._artifact = description, Artifact.of(neff.data)
        self._model = model_for(self._artifact)
        self._weights: Weights | None = None
        program = self._artifact.compiled.program
        self._types = [program.parameters[i].type for i in program.indices(Role.INPUT)]

    def load(self) -> None:
        if self._model.cores:
            return
        simulation = current_simulation()
        self._model.check_instance(simulation.instance)
        count = self._description.replicas or min(_DEFAULT_REPLICAS, len(simulation.acquire_cores()))
        is_pipeline = self._artifact.compiled.pipeline_cores > 1
        self._weights = Weights(simulation.executor, self._artifact, {})
        self._model.load(simulation, nc_count=AUTOMATIC if is_pipeline else count, with_tensors=True)

    def run(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        given = [TensorType(x.shape, ELEMENT_TYPES.get(x.dtype, x.dtype.name)) for x in arrays]
        if given != self._types:
            raise DeviceValueError(
                f"Invalid inputs for {self._description.name}: {', '.join(map(str, given))}",
                cause=f"it was compiled for {', '.join(map(str, self._types))}",
            )
        outputs = self._model.execute([xla.from_numpy(x) for x in arrays], self._weights)
        return [xla.to_numpy(x) for x in outputs]


_loaded: dict[tuple[bytes, int], _LoadedNeff] = {}  # By the description, and the address of the NEFF.
_loading = fork_safe(threading.Lock())


def execute(description: Any, neff: Any, *inputs: Any) -> list[Any]:
    """Run a NeuronOp. The first call loads its NEFF, which stays loaded while its variable lives."""
    text, data = description.numpy(), private.view_of(neff)
    key = text, data.ctypes.data
    with private.eager_mode():
        with _loading:
            if (loaded := _loaded.get(key)) is None:
                loaded = _loaded[key] = _LoadedNeff(Description.decode(text), data)
                if (owner := private.variable_holding(data)) is not None:
                    weakref.finalize(owner, _loaded.pop, key, None).atexit = False
            loaded.load()
        return [tf.constant(x) for x in loaded.run([private.view_of(x) for x in inputs])]
