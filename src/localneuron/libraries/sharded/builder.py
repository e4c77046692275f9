"""`ModelBuilder`: trace rank 0's graphs without weights, and shard a checkpoint for every rank."""

import itertools
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from localneuron import differences, events, files, overlay
from localneuron.compiler import flags
from localneuron.errors import InputError, warn
from localneuron.files.writing import FilePath
from localneuron.frontends import names
from localneuron.frontends.common import default_options
from localneuron.frontends.torch.install import install
from localneuron.frontends.torch.tracing import pipeline
from localneuron.libraries import dry_run, options
from localneuron.libraries.nxd.grid import recording_as
from localneuron.libraries.nxd.groups import sharing_one_graph
from localneuron.libraries.nxd.layers import SPMDRank
from localneuron.libraries.nxd.placement import init_on_device
from localneuron.libraries.nxd.sharding import run_preshard_hooks, splits_of
from localneuron.libraries.sharded import checkpoints, nodes, shapes
from localneuron.libraries.sharded.file import SavableModel
from localneuron.libraries.sharded.model import Bucket
from localneuron.libraries.sharded.zeros import UntouchedZeros, untouched_like
from localneuron.simulations import current_events

DEFAULT_FLAGS = ("--auto-cast=none",)
_NAMED = 5

State = dict[str, Tensor]

_UNBUILT = differences.NotBuilt(
    "Pipeline, expert and multi-instance parallelism in `ModelBuilder`",
    "One process computes all of the ranks, and so needs all of their weights. Give one `tp_degree` for the "
    "whole model. NxD Inference's own models may span instances.",
)
LAYOUTS = differences.IgnoredOption(
    "`priority_model_idx`, `num_cores_per_group` and `weights_to_skip_layout_optimization` of `ModelBuilder`",
    "Weights and the KV cache have one layout for all graphs.",
)
differences.Harmless(
    "A call's shapes choose its graph, whatever `ModelBuilder`'s `router` and `bucket_config`. It starts no "
    "process, and so needs no `master_proc_env_vars` or `init_custom_process_group_fn`."
)
differences.Harmless(
    "`parallel_model_trace` traces one rank after the other, whatever `max_parallel_compilations`."
)
differences.Harmless(
    "A served model's NEFFs skip the compile cache, and leave work files only under `BASE_COMPILE_WORK_DIR`."
)
differences.Matched(
    "A checkpoint's weights that the model lacks are dropped, with a warning.", "real library"
)


def shard_path(folder: FilePath, rank: int) -> Path:
    return Path(folder, f"tp{rank}_sharded_checkpoint.safetensors")


def shard_files(folder: FilePath) -> list[Path]:
    return files.named(folder, r"tp\d+_sharded_checkpoint\.safetensors")


def read_shards(folder: Path, degree: int) -> list[State]:
    paths = [shard_path(folder, rank) for rank in range(degree)]
    return files.read_consistently(lambda: paths, lambda: list(map(checkpoints.read_file, paths)))


def write_shards(shards: Sequence[State], folder: FilePath) -> None:
    with files.atomic_update(folder, lambda: shard_files(folder)) as new:
        for rank, shard in enumerate(shards):
            checkpoints.write_file(shard, shard_path(new, rank))


def holds_shards(folder: Path, shards: Sequence[State]) -> bool:
    """Whether the shard files in `folder` hold exactly these tensors."""
    if set(shard_files(folder)) != {shard_path(folder, rank) for rank in range(len(shards))}:
        return False
    try:
        for rank, shard in enumerate(shards):
            saved = checkpoints.read_file(shard_path(folder, rank))
            torch.testing.assert_close(saved, shard, rtol=0, atol=0, equal_nan=True)
    except (AssertionError, InputError):
        return False
    return True


class BaseModelInstance:
    """A model to trace. `module_cls` makes it, and `input_output_aliases` maps its state to outputs."""

    def __init__(self, module_cls: Callable[[], nn.Module] | None, input_output_aliases: Any) -> None:
        self.module: Any = None
        self.module_cls, self.input_output_aliases = module_cls, [input_output_aliases]

    def load_module(self) -> None:
        assert self.module_cls is not None
        self.module = self.module_cls()

    def get(self, bucket_rank: int, **kwargs: Any) -> tuple[nn.Module, Mapping[Tensor, int]]:
        return self.module, self.input_output_aliases[0]


def output_structure(outputs: Any, aliased: set[int]) -> Any:
    """Return the outputs' structure without the state, with each remaining tensor's index in its place."""
    seen, kept, dropped = itertools.count(), itertools.count(), object()

    def of(value: Any) -> Any:
        if isinstance(value, Tensor):
            return dropped if next(seen) in aliased else next(kept)
        if isinstance(value, dict):
            return {name: part for name, x in value.items() if (part := of(x)) is not dropped}
        return (
            [part for x in value if (part := of(x)) is not dropped]
            if isinstance(value, list | tuple)
            else None
        )

    skeleton = of(outputs)
    return skeleton[0] if aliased and isinstance(skeleton, list) and len(skeleton) == 1 else skeleton


@dataclass
class _Entry:
    key: str
    instance: BaseModelInstance
    examples: Sequence[Sequence[Tensor]]
    words: list[str]


class ModelBuilder:
    def __init__(
        self,
        router: Any,
        tp_degree: int,
        checkpoint_loader: Callable[[], State],
        *,
        compiler_workdir: FilePath | None = None,
        logical_nc_config: int | None = None,
        start_rank_id: int = 0,
        pp_degree: int = 1,
        ep_degree: int = 1,
        local_ranks_size: int | None = None,
        world_size: int | None = None,
        num_cores_per_group: int = 1,
        weights_to_skip_layout_optimization: Collection[str] = (),
        init_custom_process_group_fn: Callable[[], Any] | None = None,
        master_proc_env_vars: Mapping[str, str] | None = None,
        debug: bool = False,
        compiler_flag_hook: Callable[[str, Any, int, str], str] | None = None,
    ) -> None:
        if compiler_flag_hook:
            names.require_argument("neuronx_distributed.trace.ModelBuilder", "compiler_flag_hook")
        self.compiler_flag_hook = compiler_flag_hook
        options.refuse_set(
            _UNBUILT,
            "ModelBuilder",
            start_rank_id=bool(start_rank_id),
            pp_degree=pp_degree != 1,
            ep_degree=ep_degree != 1,
            local_ranks_size=local_ranks_size not in (None, tp_degree),
            world_size=world_size not in (None, tp_degree),
        )
        options.note_set(
            LAYOUTS,
            num_cores_per_group=num_cores_per_group != 1,
            weights_to_skip_layout_optimization=weights_to_skip_layout_optimization,
        )
        install()
        self.tp_degree, self.checkpoint_loader = tp_degree, checkpoint_loader
        self.compiler_workdir, self.logical_nc_config = compiler_workdir, logical_nc_config
        self.local_degree = tp_degree  # The ranks on each node.
        self._entries: list[_Entry] = []

    def add(
        self,
        key: str,
        model_instance: BaseModelInstance,
        example_inputs: Sequence[Sequence[Tensor]],
        compiler_args: str | Sequence[str] | None = None,
        bucket_config: Any = None,
        priority_model_idx: int | None = None,
    ) -> "ModelBuilder":
        """Add a model, which gets one graph for each example."""
        options.note_set(LAYOUTS, priority_model_idx=priority_model_idx is not None)
        words = flags.split(compiler_args)
        named = {word.partition("=")[0] for word in words}
        words += [flag for flag in DEFAULT_FLAGS if flag.partition("=")[0] not in named]
        if self.logical_nc_config and self.logical_nc_config != default_options(words).lnc_size:
            words.append(f"--logical-nc-config={self.logical_nc_config}")
        self._entries.append(_Entry(key, model_instance, example_inputs, words))
        return self

    @staticmethod
    def on_meta_device(
        instance: BaseModelInstance, bucket: int = 0
    ) -> tuple[nn.Module, Mapping[Tensor, int]]:
        if instance.module is None:
            with init_on_device(torch.device("meta")), UntouchedZeros():
                instance.load_module()
        module, aliases = instance.get(bucket)
        return module.eval(), aliases or {}

    def trace(self, initialize_model_weights: bool = True, dry_run: bool = False) -> Any:
        """Compile every graph, and return the model. With `dry_run`, return None."""
        for entry in self._entries:
            chosen = default_options(entry.words)
            nodes.check_degree(self.tp_degree, self.local_degree, chosen.target, chosen.lnc_size)
        with recording_as(0, self.tp_degree), sharing_one_graph():
            buckets = [self._bucket(each, n) for each in self._entries for n in range(len(each.examples))]
        model = SavableModel(self.tp_degree, buckets)
        # The graphs are loaded together, so one that is only exported needs more than any one of them.
        current_events().record(events.Demand(sum(model.predicted_bytes().values())))
        if dry_run:
            return None
        if initialize_model_weights:
            model.saves_weights = True
            model.load_weights(self.shard_checkpoint, copy=True)
            self.check_checkpoint_if_dry()
        return model

    def _bucket(self, entry: _Entry, number: int) -> Bucket:
        module, aliases = self.on_meta_device(entry.instance, number)
        folder = self.compiler_workdir and Path(self.compiler_workdir, entry.key, f"_tp0_bk{number}")
        example = entry.examples[number]
        inputs = (example,) if isinstance(example, Tensor) else tuple(example)
        name = f"{entry.key}[{number}]" if len(entry.examples) > 1 else entry.key
        words = entry.words
        if self.compiler_flag_hook:
            added = SimpleNamespace(model_instance=entry.instance, example_inputs=entry.examples)
            words = flags.split(self.compiler_flag_hook(entry.key, added, number, shlex.join(words)))
        captured, artifact = pipeline.compiled(module, inputs, aliases, words, folder, True, name)
        return Bucket(entry.key, artifact, output_structure(captured.outputs, set(aliases.values())))

    def shard_checkpoint(self, serialize_path: FilePath | None = None) -> list[State]:
        """Return each rank's weights, as views of the checkpoint where possible.

        A dry run reads only the checkpoint's shapes, and writes no shards. It gets zeros.
        """
        if dry_run.is_active():
            self.check_checkpoint_if_dry()
            overlay.note_zeros()
            if serialize_path is not None:
                dry_run.skip_save()
            zeros = {name: untouched_like(x) for _, wanted in self._weights() for name, x in wanted.items()}
            return [dict(zeros) for _ in range(self.tp_degree)]
        shards = self._shards(self._weights(), self.checkpoint_loader(), self.tp_degree)
        if serialize_path is not None:
            write_shards(shards, serialize_path)
        return shards

    def check_checkpoint_if_dry(self) -> None:
        """In a dry run, shard the checkpoint's shapes, if its files are there to tell them."""
        loader = getattr(self.checkpoint_loader, "func", self.checkpoint_loader)
        # A loader of any other name than NxD Inference's might download the weights, or make them.
        if dry_run.may_check_weights() and getattr(loader, "__name__", "") == "checkpoint_loader_fn":
            models = self._weights()
            shapes.check(self.checkpoint_loader, lambda state: self._shards(models, state, 1))

    def _shards(self, models: list[tuple[nn.Module, State]], state: State, count: int) -> list[State]:
        """Return the weights of the first `count` ranks."""
        shards: list[State] = [{} for _ in range(count)]
        with recording_as(0, self.tp_degree):
            unused_keys = [self._shard_module(*each, dict(state), shards) for each in models]
        if unused := sorted(set.intersection(*unused_keys) if unused_keys else ()):
            warn(
                f"Removing redundant keys from checkpoint: {unused[:_NAMED]}",
                cause=f"the model has no place for {len(unused)} of its weights, and computes without them",
                fix="Check that the model's class and config are this checkpoint's.",
            )
        return shards

    def _weights(self) -> list[tuple[nn.Module, State]]:
        """List the models, each with those of rank 0's weights that no earlier model has."""
        found, seen = [], set[str]()
        with recording_as(0, self.tp_degree):
            for entry in self._entries:
                module, aliases = self.on_meta_device(entry.instance)
                held = [*module.named_parameters(), *module.named_buffers()]
                skipped = set(map(id, aliases))
                if wanted := {name: x for name, x in held if id(x) not in skipped and name not in seen}:
                    found.append((module, wanted))
                    seen.update(wanted)
        return found

    def _shard_module(self, module: nn.Module, wanted: State, state: State, shards: list[State]) -> set[str]:
        """Add the wanted weights to `shards`, and return the checkpoint's keys that `module` lacks."""
        run_preshard_hooks(module, state)
        for name, part in module.named_modules():
            if isinstance(part, SPMDRank):
                state.setdefault(f"{name}.rank", torch.arange(part.world_size, dtype=torch.int32))
        for name, own in wanted.items():
            if fetch := getattr(own, "get_tensor_from_state_dict", None):  # As for a transposed weight.
                state[name] = fetch(name.removesuffix(name.rpartition(".")[2]), state)
        missing = [name for name, x in wanted.items() if name not in state and x.is_meta]
        if missing:
            unused_keys = [name for name in state if name not in wanted]
            fix = "Check that it is this model's, or rename its keys in convert_hf_to_neuron_state_dict."
            if all(name.endswith(".scale") for name in missing):
                fix = "Quantise those layers in the checkpoint, or list them in modules_to_not_convert."
            raise InputError(
                f"Missing weight tensor with key {missing[0]}",
                cause=f"the checkpoint lacks {len(missing)} of the model's {len(wanted)} weights: "
                f"{missing[:_NAMED]}. Its unused keys begin with {unused_keys[:_NAMED]}",
                fix=fix,
            )
        splits = splits_of(module, self.tp_degree)
        for name, own in wanted.items():
            given, split = state.get(name, own), splits.get(name)
            _check_fit(name, given, own, split.whole_shape(own) if split else list(own.shape))
            for rank, shard in enumerate(shards):
                shard[name] = split.cut(given, rank) if split else given
        # GPT-2 and similar models store their 4-dimensional causal mask as a "bias".
        weights = {name for name, x in state.items() if isinstance(x, Tensor) and x.dim() < 4}
        return {name for name in weights if name.endswith((".weight", ".bias"))} - module.state_dict().keys()


def _check_fit(name: str, given: Tensor, own: Tensor, shape: list[int]) -> None:
    subject = f"The checkpoint does not fit the model at {name}"
    if list(given.shape) != shape:
        cause = f"it has the shape {list(given.shape)}, and the model takes {shape}"
        fix = "Check that the config is this checkpoint's. If the model pads its heads, try another degree."
        raise InputError(subject, cause=cause, fix=fix)
    if given.dtype != own.dtype and 1 in (given.itemsize, own.itemsize):
        raise InputError(
            subject,
            cause=f"it holds {given.dtype}, and the model takes {own.dtype}",
            fix="Give the model the checkpoint's quantization_dtype and modules_to_not_convert.",
        )
