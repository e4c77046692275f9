"""`NeuronApplicationBase`: compile an application's models into a folder, and load them with weights."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from localneuron import differences, files
from localneuron.compiler.flags import FP8_FLAG
from localneuron.errors import InputError
from localneuron.files.writing import FilePath
from localneuron.libraries import dry_run, extras
from localneuron.libraries.nxdi import lora, medusa, quantization
from localneuron.libraries.nxdi.eager import EagerModel
from localneuron.libraries.nxdi.inference_config import FILE as CONFIG_FILE
from localneuron.libraries.nxdi.inference_config import InferenceConfig
from localneuron.libraries.nxdi.neuron_config import QUANTIZED_DTYPES, NeuronConfig, invalid, log
from localneuron.libraries.nxdi.wrapper import ModelWrapper
from localneuron.libraries.sharded import checkpoints, file, shapes
from localneuron.libraries.sharded.builder import (
    ModelBuilder,
    State,
    holds_shards,
    read_shards,
    shard_files,
    write_shards,
)
from localneuron.libraries.sharded.model import ShardedModel
from localneuron.settings import serving
from localneuron.targets.chips import FIXED_CODE_BYTES, GiB

COMPILED_MODEL_FILE_NAME, WEIGHTS = "model.pt", "weights"

_STALE_SHARDS = differences.DeviceFault(
    "A compiled model that is saved without its weights keeps any sharded weights that its folder holds, "
    "even "
    "another model's. We replace those with its own.",
    "real library",
    fix="Save each model in a folder of its own, or save its shards with it.",
)


@dataclass(frozen=True)
class KeyedGraphs:
    """The graphs that have one key, of a model whose weights and state all keys share."""

    traced: ShardedModel
    key: str

    @property
    def nxd_model(self) -> "KeyedGraphs":
        return self

    @property
    def state(self) -> list[State]:
        """Views of each rank's KV cache. They stay valid, since the graphs update it in place."""
        return [self.traced.state_of(rank) for rank in range(self.traced.degree)]

    def __call__(self, *inputs: Tensor) -> Any:
        return self.traced(*inputs, key=self.key)


class NeuronApplicationBase(nn.Module):
    """A set of compiled models. A subclass adds `ModelWrapper`s to `models`, and defines `forward`."""

    _model_cls: Any = None
    _STATE_DICT_MODEL_PREFIX, _NEW_STATE_DICT_MODEL_PREFIX = "model.", ""

    def __init__(
        self, model_path: FilePath, config: Any = None, neuron_config: NeuronConfig | None = None
    ) -> None:
        super().__init__()
        self.model_path = os.fspath(model_path)
        self.config = config if config is not None else self.get_config_cls().load(model_path)
        if neuron_config is not None:
            self.config.neuron_config = neuron_config
        self.validate_config(self.config)
        self.neuron_config, self.fused_spec_config = self.config.neuron_config, self.config.fused_spec_config
        self.on_device_sampling = self.neuron_config.on_device_sampling_config is not None
        self.models: list[ModelWrapper] = []
        self.traced_model: Any = None
        self.is_compiled = self.is_loaded_to_neuron = False
        self._loaded_from: FilePath = ""

    @classmethod
    def get_config_cls(cls) -> type[InferenceConfig]:
        return InferenceConfig

    @classmethod
    def get_neuron_config_cls(cls) -> type[NeuronConfig]:
        return cls.get_config_cls().get_neuron_config_cls()

    @classmethod
    def validate_config(cls, config: InferenceConfig) -> None:
        if getattr(config, "neuron_config", None) is None:
            raise invalid("the config must include a NeuronConfig")
        config.neuron_config.check_built()

    def get_compiler_args(self) -> str | None:
        return None

    def get_builder(self, debug: bool = False) -> ModelBuilder:
        target = self.neuron_config.target
        builder = ModelBuilder(
            None,
            self.neuron_config.tp_degree,
            self.checkpoint_loader_fn,
            compiler_workdir=serving.COMPILE_WORK_DIR.get(),
            logical_nc_config=self.neuron_config.logical_nc_config,
        )
        if self.neuron_config.nodes():
            builder.local_degree = self.neuron_config.local_ranks_size
        fp8 = f"--internal-hlo2tensorizer-options={FP8_FLAG}" * self.neuron_config.needs_e4m3
        for model in self.models:
            words = f"{model.compiler_args or ''} {fp8} {f'--target={target}' if target else ''}"
            builder.add(model.tag, model.get_model_instance(), model.input_generator(), words)
        return builder

    def compile(
        self,
        compiled_model_path: FilePath,
        debug: bool = False,
        pre_shard_weights_hook: Any = None,
        dry_run: bool = False,
    ) -> None:
        """Compile into a folder, which needs no weights unless it shards them. A dry run only predicts."""
        self.validate_config(self.config)
        folder, began = files.make_folder(compiled_model_path), time.perf_counter()
        traced = self.get_builder(debug).trace(initialize_model_weights=False)
        log.info("Compiled %d graphs in %.1f seconds", len(traced.buckets), time.perf_counter() - began)
        if dry_run:
            print(describe(traced))
            if not (folder / COMPILED_MODEL_FILE_NAME).exists():
                self.config.save(folder)
            return
        with_shards = self.neuron_config.save_sharded_checkpoint and not self.neuron_config.skip_sharding
        with self.saving(traced, folder, with_shards, pre_shard_weights_hook) as new:
            self.config.save(new)
        self.is_compiled = True

    @contextmanager
    def saving(
        self, traced: ShardedModel, folder: Path, with_shards: bool, hook: Any = None
    ) -> Iterator[Path]:
        """Save the graphs in one atomic update, to which the caller adds its config."""

        def superseded() -> list[Path]:
            return shard_files(folder / WEIGHTS) if shard_files(new / WEIGHTS) else []

        with files.atomic_update(folder, superseded) as new:
            if with_shards:
                self.shard_weights(new, False, hook)
            elif shard_files(folder / WEIGHTS):
                dry_run.save(lambda: self._replace_stale_shards(folder / WEIGHTS, new / WEIGHTS, hook))
            yield new
            file.save(traced, new / COMPILED_MODEL_FILE_NAME)

    def _replace_stale_shards(self, old: Path, new: Path, hook: Any) -> None:
        """Write this model's shards to `new`, unless those in `old` are its own already."""
        try:
            shards = self._own_shards(hook)
        except (OSError, InputError):  # Compiling needs no checkpoint, and these may be the only weights.
            return
        if holds_shards(old, shards):
            return
        write_shards(shards, new)
        _STALE_SHARDS.report(
            f"The sharded weights in {old} were another model's, and have been replaced",
            cause="on the device they would stay, and a load of sharded weights would get the other model",
        )

    def _own_shards(self, hook: Any) -> list[State]:
        """Shard the checkpoint. A model that was made from a folder of shards alone has only those."""
        if hook:
            hook(self)
        try:
            return self.get_builder().shard_checkpoint()
        except extras.MissingFileError:
            presharded, degree = Path(self.model_path, WEIGHTS), self.neuron_config.tp_degree
            if len(shard_files(presharded)) != degree:
                raise
            return read_shards(presharded, degree)

    def shard_weights(
        self, compiled_model_path: FilePath, debug: bool = False, pre_shard_weights_hook: Any = None
    ) -> None:
        folder = Path(compiled_model_path, WEIGHTS)
        if dry_run.may_check_weights() and not pre_shard_weights_hook:
            self.get_builder().check_checkpoint_if_dry()
        dry_run.save(lambda: write_shards(self._own_shards(pre_shard_weights_hook), folder))

    def load(
        self,
        compiled_model_path: FilePath,
        start_rank_id: int | None = None,
        local_ranks_size: int | None = None,
        skip_warmup: bool = False,
    ) -> None:
        traced = file.load(Path(compiled_model_path, COMPILED_MODEL_FILE_NAME))
        for model in self.models:
            model.takes_embeddings = False
        self.attach(traced, compiled_model_path)
        self.load_weights(compiled_model_path, start_rank_id, local_ranks_size)

    def attach(self, traced: ShardedModel, origin: FilePath) -> None:
        """Make `traced` run the models, in place of any earlier compiled model."""
        compiled = sorted((bucket.key, bucket.shapes) for bucket in traced.buckets)
        wanted = sorted(
            (m.tag, tuple(tuple(x.shape) for x in xs)) for m in self.models for xs in m.input_generator()
        )
        if not set(wanted) <= set(compiled) or traced.degree != self.neuron_config.tp_degree:
            raise InputError(
                f"The compiled model in {os.fspath(origin)} does not fit this config",
                cause=f"it has degree {traced.degree} and the graphs {_summary(compiled)}; the config needs "
                f"degree {self.neuron_config.tp_degree} and {_summary(wanted)}",
                fix="Compile it again, or construct the model from that folder alone.",
            )
        if isinstance(self.traced_model, ShardedModel):
            self.traced_model.unload()
        self.traced_model, self.is_loaded_to_neuron = traced, False
        for model in self.models:
            model.model = KeyedGraphs(traced, model.tag)

    def load_weights(
        self,
        compiled_model_path: FilePath,
        start_rank_id: int | None = None,
        local_ranks_size: int | None = None,
    ) -> None:
        if self.traced_model is None:
            raise invalid("the model is not loaded", "Call load(compiled_model_path) first.")
        given = {"start_rank_id": start_rank_id, "local_ranks_size": local_ranks_size}
        vars(self.neuron_config).update({name: x for name, x in given.items() if x is not None})
        if (nodes := self.neuron_config.nodes()) != self.traced_model.nodes:
            self.traced_model.unload()
        for each in (self.traced_model, *self.models):
            each.nodes = nodes
        saved = partial(read_shards, Path(compiled_model_path, WEIGHTS), self.neuron_config.tp_degree)
        is_presharded = self.neuron_config.save_sharded_checkpoint or self.neuron_config.skip_sharding
        self.traced_model.load_weights(
            saved if is_presharded else lambda: self.get_builder().shard_checkpoint()
        )
        if dry_run.may_check_weights() and is_presharded:
            shapes.check(saved, self.traced_model.check_weights)
        elif dry_run.may_check_weights():
            self.get_builder().check_checkpoint_if_dry()
        self.is_loaded_to_neuron, self._loaded_from = True, compiled_model_path

    def add_embedding_graphs(self) -> None:
        """Give the loaded model graphs that take embeddings for ids. The KV cache keeps its contents."""
        for model in self.models:
            model.takes_embeddings = True
        try:
            traced = self.get_builder().trace(initialize_model_weights=False)
        except BaseException:
            for model in self.models:
                model.takes_embeddings = False
            raise
        kept = [{name: x.clone() for name, x in own.items()} for own in self.models[0].model.state]
        traced.listeners = self.traced_model.listeners
        self.attach(traced, self._loaded_from)
        self.load_weights(self._loaded_from)
        for own, earlier in zip(self.models[0].model.state, kept, strict=True):
            for name, x in own.items():
                x.copy_(earlier[name])

    def to_cpu(self) -> None:
        """Run the models in eager PyTorch, with none of the device's rules."""
        self.neuron_config.on_cpu = True
        self.traced_model = EagerModel(self.neuron_config, self.models, self.get_builder())

    def checkpoint_loader_fn(self, mmap: bool = False) -> State:
        state = self.get_state_dict(self.checkpoint_path(self.model_path, self.config), self.config)
        if self.neuron_config.lora_config:
            lora.add_weights(state, self.neuron_config.lora_config)
        if self.neuron_config.is_medusa:
            heads = Path(self.checkpoint_source(self.model_path, self.config), medusa.HEADS_FILE)
            return {f"target_model.{name}": x for name, x in state.items()} | checkpoints.read_file(heads)
        if not self.neuron_config.enable_fused_speculation:
            return state
        fused: Any = self.fused_spec_config
        path, config = fused.draft_model_path, fused.draft_config
        parts = {
            "target_model": state,
            "draft_model": self.get_state_dict(self.checkpoint_path(path, config), config),
        }
        return {f"{prefix}.{name}": x for prefix, part in parts.items() for name, x in part.items()}

    @staticmethod
    def checkpoint_source(model_path: FilePath, config: InferenceConfig) -> FilePath:
        """Return where the weights are. A model made from its compiled folder finds them by its config."""
        is_compiled = Path(model_path, CONFIG_FILE).exists() and not checkpoints.has_weights(model_path)
        return (is_compiled and getattr(config, "_name_or_path", None)) or model_path

    @classmethod
    def checkpoint_path(cls, model_path: FilePath, config: InferenceConfig) -> FilePath:
        wanted = config.neuron_config
        return (
            wanted.quantized_checkpoints_path
            if wanted.quantized
            else cls.checkpoint_source(model_path, config)
        )

    @classmethod
    def get_state_dict(cls, model_path: FilePath, config: InferenceConfig) -> State:
        old, new = cls._STATE_DICT_MODEL_PREFIX, cls._NEW_STATE_DICT_MODEL_PREFIX
        state = {}
        for name, tensor in checkpoints.load_state_dict(model_path).items():
            name = new + name.removeprefix(old) if name.startswith(old) else name
            state[name.replace(".weight_scale", ".scale")] = tensor
        state = cls.convert_hf_to_neuron_state_dict(state, config)
        if getattr(config, "tie_word_embeddings", False):
            cls.update_state_dict_for_tied_weights(state)
        return state

    @staticmethod
    def convert_hf_to_neuron_state_dict(state_dict: State, config: InferenceConfig) -> State:
        return state_dict

    @staticmethod
    def update_state_dict_for_tied_weights(state_dict: State) -> None:
        if "embed_tokens.weight" in state_dict:
            state_dict.setdefault("lm_head.weight", state_dict["embed_tokens.weight"])

    @staticmethod
    def load_hf_model(model_path: FilePath, **kwargs: Any) -> Any:
        return extras.transformers().AutoModelForCausalLM.from_pretrained(model_path, **kwargs)

    @classmethod
    def generate_quantized_state_dict(cls, model_path: FilePath, config: InferenceConfig) -> State:
        wanted = config.neuron_config
        quantized = quantization.quantize_model(
            cls.load_hf_model(model_path),
            QUANTIZED_DTYPES[wanted.quantization_dtype],
            wanted.quantization_type == "per_channel_symmetric",
            wanted.modules_to_not_convert,
        )
        return cls.prepare_quantized_state_dict(quantized)

    @classmethod
    def prepare_quantized_state_dict(cls, hf_model_quant: nn.Module) -> dict[str, Tensor]:
        return hf_model_quant.state_dict()

    @classmethod
    def save_quantized_state_dict(cls, model_path: FilePath, config: InferenceConfig) -> None:
        if not (path := config.neuron_config.quantized_checkpoints_path):
            raise invalid("there is no quantized_checkpoints_path to save to")
        dry_run.save(lambda: checkpoints.save(cls.generate_quantized_state_dict(model_path, config), path))

    def reset(self) -> None:
        """Do nothing. A subclass that keeps state between calls overrides this."""


def _summary(graphs: list[tuple[str, tuple]]) -> list[str]:
    return [f"{key} {list(map(list, shapes[:2]))}" for key, shapes in graphs[:8]]


def describe(model: ShardedModel) -> str:
    """Say whether a compiled model is predicted to fit, and how long each of its graphs takes."""
    compiled, sizes = model.buckets[0].artifact.compiled, model.predicted_bytes()
    total = sum(sizes.values())
    fits = total - FIXED_CODE_BYTES * compiled.lnc_size <= compiled.chip.usable_bytes
    lines = [
        f"[localneuron] Predicted for {model.degree} cores of {compiled.target}: "
        f"it {'fits' if fits else 'does not fit'}, with {total / GiB:.2f} GiB of "
        f"{compiled.chip.bank_bytes / GiB:.0f} GiB on each",
        "  " + ", ".join(f"{name} {size / GiB:.2f}" for name, size in sizes.items()),
    ]
    for bucket in model.buckets:
        shapes = " ".join(str(list(shape)) for shape in bucket.shapes[:2])
        lines.append(f"  {bucket.key} {shapes}: {bucket.predicted_seconds * 1e3:.2f} ms predicted")
    return "\n".join(lines)
