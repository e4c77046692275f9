"""`parallel_model_trace`: trace each rank of a tensor-parallel model, and call them as one module."""

import json
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from localneuron import differences, files
from localneuron.compiler import flags
from localneuron.compiler.program import Role
from localneuron.device import span
from localneuron.errors import DeviceValueError, InputError
from localneuron.files.writing import FilePath
from localneuron.frontends.common import default_options
from localneuron.frontends.torch.dtypes import from_buffer, to_buffer
from localneuron.frontends.torch.inference import buckets
from localneuron.frontends.torch.install import install
from localneuron.frontends.torch.tracing.binding import Binding, check_argument
from localneuron.frontends.torch.tracing.loader import Place
from localneuron.frontends.torch.tracing.operators import bindings_in
from localneuron.frontends.torch.tracing.pipeline import arguments_of, trace_whole
from localneuron.frontends.torch.tracing.weight_watch import WeightWatch
from localneuron.libraries import extras
from localneuron.libraries.nxd.grid import recording_as
from localneuron.simulations import current_simulation

FORMAT_VERSION = 1
_MANIFEST = "ranks.json"

_INLINED_BUCKETS = differences.Refusal(
    "`parallel_model_trace` takes a `bucket_config` only with `inline_weights_to_neff=False`. The manual "
    "does not say so, so a plain run only warns.",
    "real library",
    fix="Pass inline_weights_to_neff=False.",
    raises=DeviceValueError,
)
_SHARED_WEIGHTS = differences.IgnoredOption(
    "`inline_weights_to_neff=False` of `parallel_model_trace`, with a `bucket_config`",
    "Each bucket holds its own copy of the weights, so the predicted memory is too high.",
)

_RankCall = tuple[Binding, list[Tensor]]


class _RankCalls:
    """Collects the other ranks' arguments, so that rank 0's call can run all the ranks together."""

    def __init__(self) -> None:
        self.calls: list[_RankCall] = []
        self._spans: dict[int, tuple[WeightWatch, span.Span]] = {}  # By the id of rank 0's model.

    def leave(self, binding: Binding, tensors: list[Tensor]) -> list[Tensor]:
        self.calls.append((binding, tensors))
        return [torch.empty(0)] * len(binding.model.artifact.compiled.program.graph.outputs)

    def lead(self, binding: Binding, tensors: list[Tensor]) -> list[Tensor]:
        calls = [(binding, tensors), *self.calls]
        for each, given in calls:
            for position, pair in enumerate(zip(_program(each).parameters, given, strict=False)):
                check_argument(pair[0], position, pair[1])
        states = [[given[i] for i in _program(each).indices(Role.STATE)] for each, given in calls]
        buffers = [list(map(to_buffer, own)) for own in states]
        inputs = [to_buffer(tensors[i]) for i in _program(binding).indices(Role.INPUT)]
        results = iter(self._span(calls).execute(inputs, buffers))
        for own, new in zip(states, buffers, strict=True):
            for tensor, buffer in zip(own, new, strict=True):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(from_buffer(buffer))
        aliases, count = _program(binding).aliases, len(_program(binding).graph.outputs)
        return [
            tensors[aliases[i]].detach() if i in aliases else from_buffer(next(results)) for i in range(count)
        ]

    def _span(self, calls: list[_RankCall]) -> span.Span:
        held = [{i: given[i] for i in _program(each).indices(Role.SEPARATED)} for each, given in calls]
        watched, key = [x for own in held for x in own.values()], calls[0][0].model.id
        if key not in self._spans or not self._spans[key][0].matches(watched):
            watch = WeightWatch(watched)
            views = iter(watch.weights)
            weights = [{i: next(views) for i in own} for own in held]
            made = span.Span(
                current_simulation().executor, [each.model for each, _ in calls], weights, in_place=False
            )
            self._spans[key] = watch, made
        return self._spans[key][1]


def _program(binding: Binding) -> Any:
    return binding.model.artifact.compiled.program


class TensorParallelNeuronModel(nn.Module):
    """Calls the traced module of each rank in `models`, and returns rank 0's results."""

    def __init__(self, models: Sequence[torch.jit.ScriptModule]) -> None:
        super().__init__()
        self.models, self.tp_degree = nn.ModuleList(models), len(models)
        self._rank_calls, self._lock, self._is_loaded = _RankCalls(), threading.Lock(), False
        for rank, model in enumerate(models if self.tp_degree > 1 else ()):
            for binding in bindings_in(model):
                binding.joint_call = self._rank_calls.leave if rank else self._rank_calls.lead

    def load(self) -> None:
        """Load rank r on this process's core r."""
        span.cores_for(current_simulation(), self.tp_degree)
        for rank, model in enumerate(self.models):
            bindings_in(model)[0].loader.load(Place(rank, 1))
        self._is_loaded = True

    def forward(self, *tensors: Any) -> Any:
        with self._lock:
            if not self._is_loaded:
                self.load()
            try:
                first, *others = self.models
                for model in others:
                    model(*tensors)
                return first(*tensors)
            finally:
                self._rank_calls.calls.clear()


def parallel_model_trace(
    func: Callable[..., Any],
    example_inputs: Any,
    compiler_workdir: FilePath | None = None,
    compiler_args: str | Sequence[str] | None = None,
    inline_weights_to_neff: bool = True,
    bucket_config: buckets.BucketModelConfig | None = None,
    tp_degree: int = 1,
    max_parallel_compilations: int | None = None,
) -> TensorParallelNeuronModel:
    """Trace each rank. `func` is called once for each, and returns a model and its aliases."""
    install()
    options = default_options(flags.split(compiler_args))
    span.check_degree(tp_degree, options.target, options.lnc_size)
    if bucket_config and inline_weights_to_neff:
        text = "Bucketing is not supported when inline_weights_to_neff=True"
        _INLINED_BUCKETS.tolerate(text, cause="NxD's buckets share their weights, which must be separate")
    elif bucket_config:
        _SHARED_WEIGHTS.note("inline_weights_to_neff=False")
    models = []
    for rank in range(tp_degree):
        folder = None if compiler_workdir is None else Path(compiler_workdir, f"_tp{rank}")
        # The ranks draw the same numbers, so that what they all hold is equal.
        with recording_as(rank, tp_degree), torch.random.fork_rng(devices=[], enabled=rank < tp_degree - 1):
            if bucket_config:
                models.append(
                    buckets.bucket_model_trace(func, example_inputs, bucket_config, folder, compiler_args)
                )
                continue
            model, aliases = buckets.model_and_aliases(func, {})
            traced = trace_whole(
                model,
                arguments_of(model, example_inputs),
                input_output_aliases=aliases,
                compiler_workdir=folder,
                compiler_args=compiler_args,
                inline_weights_to_neff=inline_weights_to_neff,
            )
            models.append(traced)
    return TensorParallelNeuronModel(models)


def parallel_model_save(model: TensorParallelNeuronModel, save_dir: FilePath) -> None:
    with files.atomic_update(save_dir, lambda: files.named(save_dir, r"tp_\d+\.pt")) as new:
        for rank, traced in enumerate(model.models):
            with files.atomic_write(new / f"tp_{rank}.pt") as file:
                torch.jit.save(traced, file)
        with files.atomic_write(new / _MANIFEST) as file:
            file.write(json.dumps({"format": FORMAT_VERSION, "tp_degree": model.tp_degree}).encode())


def parallel_model_load(load_dir: FilePath) -> TensorParallelNeuronModel:
    install()
    path = Path(load_dir, _MANIFEST)
    model = TensorParallelNeuronModel(files.read_consistently(lambda: [path], lambda: _read_ranks(path)))
    model.load()
    return model


def _read_ranks(path: Path) -> list[torch.jit.ScriptModule]:
    subject = f"Invalid parallel model: {path.parent}"
    if not path.is_file():
        cause = f"it has no {_MANIFEST}: it is missing, was saved by the real SDK, or its save was cut short"
        raise extras.MissingFileError(subject, cause=cause, fix="Trace and save it again.")
    manifest = files.parse_object(files.read_text(path, "manifest"), subject)
    if manifest.get("format") != FORMAT_VERSION or type(degree := manifest.get("tp_degree")) is not int:
        raise InputError(subject, cause=f"its {_MANIFEST} is not of format {FORMAT_VERSION}")
    return [torch.jit.load(path.with_name(f"tp_{rank}.pt")) for rank in range(degree)]
