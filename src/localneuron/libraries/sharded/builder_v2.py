"""The second `ModelBuilder`, of release 2.25: trace a module's buckets, and run them as an `NxDModel`."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from localneuron import differences, events
from localneuron.compiler import flags, workdir
from localneuron.device import span
from localneuron.errors import DeviceError, DeviceValueError, InputError
from localneuron.files.writing import FilePath
from localneuron.frontends.common import default_options
from localneuron.frontends.torch.dtypes import TORCH_DTYPES
from localneuron.frontends.torch.install import install
from localneuron.frontends.torch.tracing import pipeline, structure
from localneuron.frontends.torch.tracing.capture import Capture, capture
from localneuron.libraries import dry_run, options
from localneuron.libraries.nxd import grid
from localneuron.libraries.nxd.groups import sharing_one_graph
from localneuron.libraries.sharded import builder, file
from localneuron.libraries.sharded.builder import State
from localneuron.libraries.sharded.model import Bucket
from localneuron.simulations import current_events

_DEFAULT_FLAGS = "--enable-saturate-infinity --auto-cast=none --model-type=transformer -O1"
_ARGUMENTS = "arguments.json"  # In a saved model: each bucket's parameter names.

_UNBUILT = differences.NotBuilt(
    "ModelBuilder V2: the separate `trace`, `compile` and `NxDModel.add`, the ranked and async modes, "
    "`get_hlo`, `get_metaneff`, and any parallelism but tensor parallelism",
    "Only the builder is there, for one tensor-parallel group. Use "
    "`ModelBuilder(model).trace(...).compile()`.",
)


@contextmanager
def NxDParallelState(
    world_size: int = 1,
    rank: int = 0,
    tensor_model_parallel_size: int = 1,
    pipeline_model_parallel_size: int = 1,
    context_parallel_size: int = 1,
    expert_model_parallel_size: int = 1,
    lnc_size: int = 1,
) -> Iterator[None]:
    """Give a block the parallel state of one rank, without any other process."""
    options.refuse_set(
        _UNBUILT,
        "NxDParallelState",
        world_size=world_size != tensor_model_parallel_size,
        pipeline_model_parallel_size=pipeline_model_parallel_size != 1,
        context_parallel_size=context_parallel_size != 1,
        expert_model_parallel_size=expert_model_parallel_size != 1,
    )
    with grid.recording_as(rank, world_size):
        yield


def shard_checkpoint(
    checkpoint: State,
    model: nn.Module,
    start_rank: int | None = None,
    end_rank: int | None = None,
    load_on_device: bool = False,
    serialize_path: FilePath | None = None,
) -> list[State]:
    """Return the weights of the ranks from `start_rank` to `end_rank`, of the current parallel state."""
    degree = grid.current().tensor.size()
    first, last = start_rank or 0, degree - 1 if end_rank is None else end_rank
    if not 0 <= first <= last < degree:
        raise DeviceValueError(f"Invalid ranks {first} to {last}", cause=f"there are ranks 0 to {degree - 1}")
    # A buffer that has no values anywhere can only be state, which starts as zeros.
    state = {x: 0 for name, x in model.named_buffers() if x.is_meta and name not in checkpoint}
    instance = builder.BaseModelInstance(lambda: model, state)
    sharder = builder.ModelBuilder(None, degree, lambda: checkpoint).add("model", instance, [])
    return sharder.shard_checkpoint(serialize_path)[first : last + 1]


def _bound(model: Callable[..., Any], args: Any, kwargs: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
    """Name the example inputs, in the order of the model's parameters."""
    signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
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


class _Trace(NamedTuple):
    captured: Capture
    names: list[str]
    degree: int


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


class ModelBuilder:
    def __init__(self, model: Callable[..., Any]) -> None:
        install()
        self.model, self._traces = model, dict[str, _Trace]()

    def trace(
        self,
        args: Tensor | Sequence[Tensor] | None = None,
        kwargs: Mapping[str, Tensor] | None = None,
        tag: str | None = None,
        spmd: bool = True,
    ) -> "ModelBuilder":
        """Add a bucket for inputs of these shapes."""
        if not spmd:
            raise DeviceValueError("spmd=False is not supported", cause="all ranks run one graph")
        inputs, found = _bound(self.model, args, kwargs), grid.find()
        degree = found.tensor.size() if found else 1
        with grid.recording_as(0, degree), sharing_one_graph():
            trace = _Trace(_capture(self.model, inputs), list(inputs), degree)
        self._traces[tag or f"bucket{len(self._traces)}"] = trace
        return self

    def compile(
        self,
        priority_model_key: str | None = None,
        compiler_workdir: FilePath | None = None,
        compiler_args: str | Mapping[str, str] | None = None,
        max_workers: int | None = None,
    ) -> "NxDModel":
        """Compile every bucket. `compiler_args` replaces the default flags, for all or by tag."""
        by_tag = compiler_args if isinstance(compiler_args, Mapping) else {}
        if unknown := {priority_model_key, *by_tag} - {None, *self._traces}:
            raise DeviceValueError(
                f"No trace has the tag {unknown.pop()!r}", cause=f"they have {[*self._traces]}"
            )
        if len(degrees := {trace.degree for trace in self._traces.values()}) != 1:
            raise DeviceValueError(
                "There is no set of traces to compile", cause="call trace first, in one parallel state"
            )
        options.note_set(builder.LAYOUTS, priority_model_key=priority_model_key is not None)
        buckets = []
        for tag, trace in self._traces.items():
            given = compiler_args if isinstance(compiler_args, str) else by_tag.get(tag)
            chosen = default_options(words := flags.split(_DEFAULT_FLAGS if given is None else given))
            span.check_degree(trace.degree, chosen.target, chosen.lnc_size)
            folder = workdir.create(Path(compiler_workdir, tag)) if compiler_workdir else None
            artifact = pipeline.compile_captured(trace.captured, chosen, words, folder, tag)
            buckets.append(Bucket(tag, artifact, builder.output_structure(trace.captured.outputs[0], set())))
        graphs = file.SavableModel(degrees.pop(), buckets)
        current_events().record(events.Demand(sum(graphs.predicted_bytes().values())))
        return NxDModel._of(graphs, {tag: trace.names for tag, trace in self._traces.items()})


def _unbuilt(name: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise _UNBUILT.error(
            f"{name} is not built",
            cause="localneuron has ModelBuilder V2's builder, and not its separate steps",
            fix="Use ModelBuilder(model).trace(...).compile().",
        )

    return refuse


trace, compile = _unbuilt("model_builder.trace"), _unbuilt("model_builder.compile")


class NxDModel(nn.Module):
    """Compiled buckets. A call runs the one whose parameter names and shapes it has."""

    _graphs: file.SavableModel
    _names: dict[str, list[str]]

    add, get_hlo, get_metaneff = (_unbuilt(f"NxDModel.{name}") for name in ("add", "get_hlo", "get_metaneff"))

    def __init__(self, world_size: int, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.world_size, self.loaded_on_neuron = world_size, False

    @classmethod
    def _of(cls, graphs: file.SavableModel, names: dict[str, list[str]]) -> "NxDModel":
        model = cls(graphs.degree)
        model._graphs, model._names = graphs, names
        return model

    def set_weights(self, sharded_checkpoint: Sequence[State]) -> None:
        if self.loaded_on_neuron:
            raise DeviceValueError(
                "The model is already on the device", cause="to_neuron has run", fix="Call replace_weights."
            )
        self._graphs.check_weights(sharded_checkpoint)
        types = self._graphs.weight_types.items()
        self._graphs.saved_shards = [
            {name: shard[name].detach().to(TORCH_DTYPES[type.dtype]) for name, type in types}
            for shard in sharded_checkpoint
        ]

    def to_neuron(self) -> None:
        graphs = self._graphs
        if self.loaded_on_neuron:
            return
        if graphs.weight_types and not graphs.saved_shards and not dry_run.is_active():
            raise DeviceError("This model has no weights", cause="set_weights must come before to_neuron")
        graphs.initialize(graphs.saved_shards or [{} for _ in range(graphs.degree)])
        graphs.saved_shards, self.loaded_on_neuron = (), True

    def replace_weights(self, sharded_checkpoint: Sequence[State]) -> None:
        self._graphs.check_weights(sharded_checkpoint)
        self._graphs.initialize(sharded_checkpoint)
        self.loaded_on_neuron = True

    def get_neff(self, key: str) -> bytes:
        return bytes({bucket.key: bucket for bucket in self._graphs.buckets}[key].artifact.data[:])

    def _buffer(self, key: str, rank: int) -> Tensor:
        assert self.loaded_on_neuron, "Call to_neuron() first."
        type = self._graphs.state_types[key]
        if dry_run.is_active():
            return torch.zeros(type.shape, dtype=TORCH_DTYPES[type.dtype])
        return self._graphs.state_of(rank)[key].view(type.shape)

    def read_from_neuron_buffer(self, buffer_key: str, rank: int) -> Tensor:
        return self._buffer(buffer_key, rank).clone()

    def write_to_neuron_buffer(self, tensor: Tensor, buffer_key: str, rank: int) -> None:
        if (buffer := self._buffer(buffer_key, rank)).shape != tensor.shape:
            raise KeyError(f"{buffer_key} has the shape {list(buffer.shape)}, not {list(tensor.shape)}")
        buffer.copy_(tensor)

    def forward(
        self, *args: Tensor, model_name: str | None = None, forward_mode: str = "default", **kwargs: Tensor
    ) -> Any:
        options.refuse_set(_UNBUILT, "NxDModel", forward_mode=forward_mode != "default")
        if not self.loaded_on_neuron:
            raise DeviceError("This model is not on the device", cause="to_neuron must come before a call")
        matches = {}
        for bucket in self._graphs.buckets:
            rest = self._names[bucket.key][len(args) :]
            if model_name in (None, bucket.key) and set(rest) == kwargs.keys():
                inputs = (*args, *(kwargs[name] for name in rest))
                if tuple(tuple(x.shape) for x in inputs) == bucket.shapes:
                    matches[bucket.key] = inputs
        if len(matches) != 1:
            known = {
                b.key: dict(zip(self._names[b.key], b.shapes, strict=True)) for b in self._graphs.buckets
            }
            raise DeviceError(
                f"{'Several buckets take' if matches else 'No bucket takes'} these inputs",
                cause=f"the model was compiled for {known}",
                fix="Choose one with model_name." if matches else "Pad the inputs to one of those.",
            )
        key, inputs = matches.popitem()
        return self._graphs(*inputs, key=key)

    def save(self, path_to_save: FilePath, save_weights: bool = False) -> None:
        self._graphs.saves_weights = save_weights and (
            self.loaded_on_neuron or bool(self._graphs.saved_shards)
        )
        self._graphs.save(path_to_save, {_ARGUMENTS: json.dumps(self._names)})

    @classmethod
    def load(
        cls, path_to_model: FilePath, start_rank: int | None = None, local_ranks_size: int | None = None
    ) -> "NxDModel":
        extra: file.ExtraFiles = {_ARGUMENTS: ""}
        graphs = file.read(path_to_model, str(path_to_model), extra)
        if not extra[_ARGUMENTS] or not isinstance(graphs, file.SavableModel):
            raise InputError(f"Cannot load {path_to_model}", cause="NxDModel.save did not write it")
        is_part = bool(start_rank) or local_ranks_size not in (None, graphs.degree)
        options.refuse_set(_UNBUILT, "NxDModel.load", local_ranks_size=is_part)
        return cls._of(graphs, json.loads(extra[_ARGUMENTS]))
