"""`Binding`, the Python object behind a traced model. It checks each call, and holds state and weights."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from localneuron import differences
from localneuron.compiler.program import Parameter, Role
from localneuron.device.artifact import Artifact
from localneuron.device.model import Model, Weights
from localneuron.errors import DeviceError, NotBuiltError
from localneuron.frontends.torch import private
from localneuron.frontends.torch.dtypes import TORCH_DTYPES, from_buffer, to_buffer
from localneuron.frontends.torch.tracing.batching import Batching
from localneuron.frontends.torch.tracing.frozen_reads import FrozenRead
from localneuron.frontends.torch.tracing.frozen_state import LostState
from localneuron.frontends.torch.tracing.loader import Loader, Settings
from localneuron.frontends.torch.tracing.weight_watch import WeightWatch
from localneuron.graph.types import NUMPY_TYPES, TensorType
from localneuron.host import xla
from localneuron.simulations import current_simulation
from localneuron.status import NrtError, Status

# Small inputs are copied into staging buffers. Wrapping a tensor for XLA takes longer than copying 16 KiB.
_MAX_STAGED_BYTES = 16 * 1024

# `ctypes.memmove` gives up the GIL, which costs more than the copy.
_memmove = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.PyDLL(None))
)

Slot = tuple[xla.Buffer, int, int]  # The buffer, its address and its size.


def _staging_slots(types: Sequence[TensorType]) -> list[Slot | None]:
    """Allocate the staging buffers of one call. An empty or large input has none."""
    return [_slot(type) if 0 < type.nbytes <= _MAX_STAGED_BYTES else None for type in types]


def _slot(type: TensorType) -> Slot:
    buffer = xla.owned_copy(np.zeros(type.shape, NUMPY_TYPES[type.dtype]))
    return buffer, xla.address(buffer), type.nbytes


WRONG_SHAPE = differences.Refusal(
    "A wrong input shape gives `Incorrect tensor shape at input #N`.", "public log"
)
WRONG_TYPE = differences.Refusal("A wrong input dtype fails. The wording is ours.", "manual")
_XLA_INPUT = differences.Refusal(
    "A traced model takes CPU tensors, and none on the `xla` device. The wording is ours.",
    "manual",
    fix="Pass tensor.cpu(). Inside a function that is being traced, call the original model.",
)
differences.Matched(
    "An input that the graph never reads is not checked: any tensor, or `None`, may be passed for it.",
    "real library",
)
_NO_RANKS = differences.Refusal(
    "`torch_neuronx.trace` compiles collectives, but its module cannot be called: only NxD and "
    "`nrt_load_collectives` load a NEFF as a rank. The wording is ours.",
    "manual",
    fix="Trace with NxD's parallel_model_trace or ModelBuilder, or load the NEFF with nrt_load_collectives.",
)


def _refuse_alone(binding: "Binding", _: list[Tensor]) -> list[Tensor]:
    raise _NO_RANKS.error(
        f"Failed to load NN: {binding.model.name}, err: {Status.INVALID}",
        cause=f"it has collectives among {binding.model.artifact.ranks} ranks, and was loaded with no other "
        "ranks",
    )


def bind(artifacts: Sequence[Artifact], settings: Settings) -> list["Binding"]:
    """Make bindings that are always loaded together. They are not loaded yet."""
    loader = Loader(artifacts, settings)
    return [Binding(model, loader) for model in loader.models]


class Binding:
    """One NEFF of a traced module, as the `neuron::forward_v2` operator calls it."""

    def __init__(self, model: Model, loader: Loader) -> None:
        self.call_checks: Sequence[FrozenRead | LostState] = ()
        self.model, self.loader, self.settings = model, loader, loader.settings
        program = model.artifact.compiled.program
        self.batching = Batching(program)
        self._parameters = [p for p in program.parameters if p.role is not Role.WEIGHT]
        self._variable_count = len(program.indices(Role.INPUT, Role.STATE))
        self._unused = program.unused_inputs()
        self._stand_ins: dict[int, Tensor] = {}
        self._aliases = list(program.aliases.items())
        self._expected = [_layout(p) for p in self._parameters[: self._variable_count]]
        self._idle_slots: list[list[Slot | None]] = []
        self._weights: tuple[WeightWatch, Weights] | None = None
        # Set for one rank of several, whose call runs them all.
        self.joint_call: Callable[[Binding, list[Tensor]], list[Tensor]] | None = None
        if model.artifact.ranks > 1:
            self.joint_call = _refuse_alone

    @property
    def has_state(self) -> bool:
        return bool(self._aliases)

    def prepare(self) -> None:
        """Prepare the weights now and not in the first call, unless the module loads asynchronously."""
        is_whole = self.model.artifact.has_weight_data and len(self._parameters) == self._variable_count
        if is_whole and self.model.cores and not self.settings.async_load:
            self._current_weights([])

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        """Run the model. `tensors` are the inputs, then the state, then the separated weights."""
        if not self.model.cores:
            self.loader.ensure_loaded()
        for each in self.call_checks:
            each.check(tensors)
        if self._unused:
            tensors = self._with_stand_ins(tensors)
        if self.joint_call:
            return self.joint_call(self, tensors)
        if self._aliases:
            return self._step(tensors)
        if self.settings.dynamic_batching:
            for position, shape in self.batching.shapes.items():
                if getattr(tensors[position], "shape", shape) != shape:
                    return self.batching.run(self._execute, tensors)
        return self._execute(tensors)

    def _with_stand_ins(self, tensors: list[Tensor]) -> list[Tensor]:
        """Replace unused inputs that do not fit by zeros. One that fits is kept for other ranks to read."""
        tensors = list(tensors)
        for position in self._unused:
            given, (shape, dtype) = tensors[position], self._parameters[position].type
            is_dense = given is not None and given.is_cpu and given.layout is torch.strided
            if not is_dense or (given.shape, given.dtype) != (shape, TORCH_DTYPES[dtype]):
                if position not in self._stand_ins:
                    self._stand_ins[position] = torch.zeros(shape, dtype=TORCH_DTYPES[dtype], device="cpu")
                tensors[position] = self._stand_ins[position]
        return tensors

    def _step(self, tensors: list[Tensor]) -> list[Tensor]:
        with self.loader.stepping:
            outputs = self._execute(tensors)
            for index, position in self._aliases:
                with torch.inference_mode(tensors[position].is_inference()):
                    tensors[position].detach().copy_(outputs[index])
        return outputs

    def _execute(self, tensors: list[Tensor]) -> list[Tensor]:
        try:
            slots = self._idle_slots.pop()
        except IndexError:
            slots = _staging_slots([p.type for p in self._parameters[: self._variable_count]])
        inputs = self._buffers(tensors, slots)
        weights = self._current_weights(tensors[self._variable_count :])
        while True:
            try:
                outputs = self.model.execute(inputs, weights)
            except NrtError as error:
                if error.status is not Status.INVALID_HANDLE:
                    raise
                self.loader.ensure_loaded()  # Another thread is moving the model.
            else:
                self._idle_slots.append(slots)
                return list(map(from_buffer, outputs))

    def _buffers(self, tensors: list[Tensor], slots: list[Slot | None]) -> list[xla.Buffer]:
        buffers: list[xla.Buffer] = []
        for tensor, layout, slot in zip(tensors, self._expected, slots, strict=False):
            is_dense = tensor is not None and tensor.is_cpu and tensor.layout is torch.strided
            if not is_dense or (tensor.shape, tensor.stride(), tensor.dtype) != layout or tensor.is_neg():
                check_argument(self._parameters[len(buffers)], len(buffers), tensor)
                buffers.append(to_buffer(tensor))
            elif slot and (source := tensor.data_ptr()):
                _memmove(slot[1], source, slot[2])
                buffers.append(slot[0])
            else:
                buffers.append(xla.from_dlpack(private.to_dlpack(tensor)))
        return buffers

    def _current_weights(self, separated: list[Tensor]) -> Weights:
        current = self._weights
        if current is not None and (not separated or current[0].matches(separated)):
            return current[1]
        # `replace_weights` holds this lock, so no call sees some of the old weights with some of the new.
        with self.loader.lock:
            if self._weights is None or not self._weights[0].matches(separated):
                for position, tensor in enumerate(separated, self._variable_count):
                    check_argument(self._parameters[position], position, tensor)
                watch = WeightWatch(separated)
                arrays = dict(enumerate(watch.weights, self._variable_count))
                self._weights = watch, Weights(current_simulation().executor, self.model.artifact, arrays)
            return self._weights[1]


def check_argument(parameter: Parameter, position: int, tensor: Tensor | None) -> None:
    name = (
        f"input #{position}" if parameter.role is Role.INPUT else f"input {parameter.label or f'#{position}'}"
    )
    shape, dtype = parameter.type.shape, TORCH_DTYPES[parameter.type.dtype]
    if tensor is None:
        raise DeviceError(
            f"Expected a tensor at {name}, and received None",
            cause="the graph reads this input",
            fix=f"Pass a tensor of shape {list(shape)}.",
        )
    if tensor.device.type == "xla":
        raise _XLA_INPUT.error(
            f"A traced model takes CPU tensors, and {name} is on {tensor.device}",
            cause="it moves its inputs to its core by itself, and cannot be part of another graph",
        )
    if not tensor.is_cpu or tensor.layout != torch.strided:
        raise NotBuiltError(
            f"A traced model takes dense CPU tensors; {name} is {tensor.layout} on {tensor.device}",
            cause="it copies each input's memory to its core",
        )
    if tensor.shape != shape:
        received, expected = (" ".join(map(str, sizes)) for sizes in (tensor.shape, shape))
        raise WRONG_SHAPE.error(
            f"Incorrect tensor shape at {name}: received {received}, expected {expected}.",
            cause=f"the model was compiled for shape {list(shape)}, and was given {list(tensor.shape)}",
            fix="Pad to the traced shape, or see torch_neuronx.dynamic_batch and bucket_model_trace.",
        )
    if tensor.dtype != dtype:
        raise WRONG_TYPE.error(
            f"Incorrect tensor type at {name}: received {tensor.dtype}, expected {dtype}.",
            cause="types are fixed when the model is compiled",
            fix=f"Convert it with .to({dtype}), or trace the model again.",
        )


def _layout(parameter: Parameter) -> tuple | None:
    """Return the shape, strides and dtype of a tensor that the executor can read without a copy."""
    model = torch.empty(parameter.type.shape, dtype=TORCH_DTYPES[parameter.type.dtype], device="meta")
    return (model.shape, model.stride(), model.dtype) if model.numel() else None
