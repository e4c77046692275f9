"""The Python object behind a traced module: its model, where that is loaded, and each call's checks."""

import json
import threading
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from localneuron.compiler.neff.read import version_error
from localneuron.compiler.program import Parameter, Role
from localneuron.errors import DeviceError, NotBuiltError
from localneuron.frontends.torch import private
from localneuron.frontends.torch.dtypes import TORCH_DTYPES, from_buffer, to_buffer, to_numpy
from localneuron.runtime.artifact import Artifact
from localneuron.runtime.host import xla
from localneuron.runtime.host.program import Weight
from localneuron.runtime.model import AUTOMATIC, Model, Weights

# Of what a saved module holds beside its NEFF. Raise it with any change, and keep reading the older ones.
FORMAT_VERSION = 1


@dataclass
class Settings:
    """What a saved module remembers of the calls that configured it."""

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def loads(cls, text: str) -> "Settings":
        fields = json.loads(text)
        if (format := fields.pop("format")) > FORMAT_VERSION:
            raise version_error(f"saved model format {FORMAT_VERSION}", f"format {format}")
        return cls(**fields)


class Binding:
    def __init__(self, artifact: Artifact, settings: Settings) -> None:
        self.model = Model(artifact)
        self.settings = settings
        self.place = (AUTOMATIC, AUTOMATIC)  # The first core and the number of cores.
        program = artifact.compiled.program
        self._parameters = [p for p in program.parameters if p.role is not Role.WEIGHT]
        self._variable_count = len(program.indices(Role.INPUT, Role.STATE))
        self._aliases = list(program.aliases.items())
        self._expected = [_layout(p) for p in self._parameters[: self._variable_count]]
        self._lock = threading.RLock()
        # State is read, computed and written back as one step.
        self._stepping: Any = threading.Lock() if self._aliases else nullcontext()
        self._weights: tuple[list[tuple[int, int]], Weights] | None = None

    def load(self) -> None:
        """Load onto `place`, in place of any earlier cores, and build the host's executable."""
        with self._lock:
            self.model.load(*self.place, with_tensors=True)
            if self.model.artifact.has_weight_data:
                self.model.artifact.host()

    def prepare(self) -> None:
        """Do now what the first call would have to."""
        if self.model.artifact.has_weight_data and len(self._parameters) == self._variable_count:
            self._current_weights([])

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        """`tensors` are the inputs, then the state, then the separated weights."""
        with self._stepping:
            inputs = self._buffers(tensors)
            if not self.model.cores:
                with self._lock:
                    if not self.model.cores:
                        self.load()
            weights = self._current_weights(tensors[self._variable_count :])
            outputs = [from_buffer(buffer) for buffer in self.model.execute(inputs, weights)]
            for index, position in self._aliases:
                tensors[position].detach().copy_(outputs[index])
        return outputs

    def _buffers(self, tensors: list[Tensor]) -> list[xla.Buffer]:
        buffers = []
        for position, (tensor, layout) in enumerate(zip(tensors, self._expected, strict=False)):
            if (
                tensor.is_cpu
                and tensor.layout is torch.strided
                and (tensor.shape, tensor.stride(), tensor.dtype) == layout
            ):
                buffers.append(xla.from_dlpack(private.to_dlpack(tensor)))
            else:
                self._check(position, tensor)
                buffers.append(to_buffer(tensor))
        return buffers

    def _current_weights(self, separated: list[Tensor]) -> Weights:
        identity = [(tensor.data_ptr(), private.version(tensor)) for tensor in separated]
        current = self._weights
        if current is None or current[0] != identity:
            by_position = dict(enumerate(separated, self._variable_count))
            for position, tensor in by_position.items():
                self._check(position, tensor)
            # Each array keeps its tensor's memory, so that no other tensor can appear at that address.
            arrays = {position: Weight(to_numpy(tensor)) for position, tensor in by_position.items()}
            self._weights = current = identity, Weights(self.model.artifact, arrays)
        return current[1]

    def _check(self, position: int, tensor: Tensor) -> None:
        parameter = self._parameters[position]
        name = (
            f"input #{position}"
            if parameter.role is Role.INPUT
            else f"input {parameter.label or f'#{position}'}"
        )
        shape, dtype = parameter.type.shape, TORCH_DTYPES[parameter.type.dtype]
        if not tensor.is_cpu or tensor.layout != torch.strided:
            raise NotBuiltError(
                f"A traced model takes dense CPU tensors; {name} is {tensor.layout} on {tensor.device}",
                cause="it moves its inputs to its core by itself, and cannot be part of another graph",
            )
        if tensor.shape != shape:
            received, expected = (" ".join(map(str, sizes)) for sizes in (tensor.shape, shape))
            raise DeviceError(
                f"Incorrect tensor shape at {name}: received {received}, expected {expected}.",
                cause=f"the model was compiled for shape {list(shape)}, and was given {list(tensor.shape)}",
                fix="Pad to the traced shape, or see torch_neuronx.dynamic_batch and bucket_model_trace.",
            )
        if tensor.dtype != dtype:
            raise DeviceError(
                f"Incorrect tensor type at {name}: received {tensor.dtype}, expected {dtype}.",
                cause="types are fixed when the model is compiled",
                fix=f"Convert it with .to({dtype}), or trace the model again.",
            )


def _layout(parameter: Parameter) -> tuple | None:
    """The shape, strides and dtype of a tensor that the executor can read as it is."""
    model = torch.empty(parameter.type.shape, dtype=TORCH_DTYPES[parameter.type.dtype], device="meta")
    return (model.shape, model.stride(), model.dtype) if model.numel() else None
