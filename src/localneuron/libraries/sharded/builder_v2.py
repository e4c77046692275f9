"""The second `ModelBuilder`, of release 2.25: trace a module's buckets, and run them as an `NxDModel`."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from localneuron import differences, events
from localneuron.errors import DeviceError, DeviceValueError, InputError
from localneuron.files.writing import FilePath
from localneuron.frontends.torch.dtypes import TORCH_DTYPES
from localneuron.libraries import dry_run, options
from localneuron.libraries.nxd import grid
from localneuron.libraries.sharded import builder, file, steps
from localneuron.libraries.sharded.builder import State
from localneuron.libraries.sharded.model import Bucket
from localneuron.simulations import current_events

_ARGUMENTS = "arguments.json"  # In a saved model: each bucket's parameter names.

_UNBUILT = differences.NotBuilt(
    "ModelBuilder V2: the ranked and async modes, any parallelism but one instance's tensor parallelism, "
    "`compile_wlo`, `get_hlo` and `get_metaneff`",
    "All ranks take one set of inputs, and return rank 0's results: gather a result in the graph. Weights "
    "have one layout, so use `compile`, whose `compiler_workdir` has the HLO.",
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


class ModelBuilder:
    def __init__(self, model: Callable[..., Any]) -> None:
        self.model, self._traces = model, dict[str, steps.TraceArtifacts]()

    def trace(
        self,
        args: Tensor | Sequence[Tensor] | None = None,
        kwargs: Mapping[str, Tensor] | None = None,
        tag: str | None = None,
        spmd: bool = True,
    ) -> "ModelBuilder":
        """Add a bucket for inputs of these shapes."""
        self._traces[tag or f"bucket{len(self._traces)}"] = steps.trace(self.model, args, kwargs, spmd)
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
        if len(degrees := {trace.hlo.degree for trace in self._traces.values()}) != 1:
            raise DeviceValueError(
                "There is no set of traces to compile", cause="call trace first, in one parallel state"
            )
        options.note_set(builder.LAYOUTS, priority_model_key=priority_model_key is not None)
        model = NxDModel(degrees.pop())
        for tag, trace in self._traces.items():
            given = compiler_args if isinstance(compiler_args, str) else by_tag.get(tag)
            folder = Path(compiler_workdir, tag) if compiler_workdir else None
            model.add(tag, trace, steps.compiled(trace.hlo, given, tag, folder))
        return model


class NxDModel(nn.Module):
    """Compiled buckets. A call runs the one whose parameter names and shapes it has."""

    def __init__(
        self,
        world_size: int,
        start_rank: int | None = None,
        local_ranks_size: int | None = None,
        state_initializer: Any = None,
        layout_transformer: Any = None,
    ) -> None:
        """State always starts as zeros, as a `state_initializer` makes it."""
        super().__init__()
        is_part = bool(start_rank) or local_ranks_size not in (None, world_size)
        options.refuse_set(
            _UNBUILT, "NxDModel", local_ranks_size=is_part, layout_transformer=layout_transformer
        )
        self.world_size, self.loaded_on_neuron = world_size, False
        self._graphs, self._names = file.SavableModel(world_size, []), dict[str, list[str]]()

    def add(
        self,
        key: str,
        trace_artifacts: steps.TraceArtifacts,
        compilation_artifacts: steps.CompilationArtifacts,
    ) -> "NxDModel":
        """Add a bucket, before the weights are set."""
        graph, subject = trace_artifacts.hlo, f"Cannot add the bucket {key!r}"
        if compilation_artifacts.source is not graph:
            raise DeviceValueError(subject, cause="it was compiled from another trace")
        if graph.degree not in (1, self.world_size):
            raise DeviceValueError(subject, cause=f"it has {graph.degree} ranks, not {self.world_size}")
        if self.loaded_on_neuron or self._graphs.saved_shards:
            raise DeviceValueError(subject, cause="the model has its weights", fix="Add every bucket first.")
        results = builder.output_structure(graph.captured.outputs[0], set())
        others = [bucket for bucket in self._graphs.buckets if bucket.key != key]
        added = Bucket(key, compilation_artifacts.artifact, results)
        self._graphs = file.SavableModel(self.world_size, [*others, added])
        self._names[key] = [each.param_name for each in trace_artifacts.provided_args]
        current_events().record(events.Demand(sum(self._graphs.predicted_bytes().values())))
        return self

    def get_available_keys(self) -> list[str]:
        return list(self._names)

    def get_hlo(self, key: str) -> Any:
        raise _UNBUILT.error("NxDModel.get_hlo is not built", cause="a model keeps only each bucket's NEFF")

    def get_metaneff(self, key: str) -> Any:
        raise _UNBUILT.error("NxDModel.get_metaneff is not built", cause="a NEFF here describes itself")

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
        if not graphs.buckets:
            raise DeviceError("This model has no buckets", cause="add must come before to_neuron")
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
        model = cls(graphs.degree, start_rank, local_ranks_size)
        model._graphs, model._names = graphs, json.loads(extra[_ARGUMENTS])
        return model
