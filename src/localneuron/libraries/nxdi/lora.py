"""Multi-LoRA serving: one base model with several adapters, of which each sequence chooses one."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from localneuron import differences, files
from localneuron.errors import DeviceValueError, InputError
from localneuron.libraries import extras
from localneuron.libraries.decoder import projection
from localneuron.libraries.nxdi.neuron_config import LoraServingConfig
from localneuron.libraries.sharded import checkpoints

_FACTOR = re.compile(r"(?:base_model\.|model\.|module\.)*(.+)\.(lora_[AB])(?:\.\w+)?\.weight")
_WEIGHT_FILES = "adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt"
_UNBUILT = """
    alora_invocation_tokens alpha_pattern layer_replication lora_bias modules_to_save
    target_parameters trainable_token_indices use_dora use_qalora
""".split()
_DEFAULT_TARGETS = ["q_proj", "k_proj", "v_proj"]

_OTHER_KINDS = differences.NotBuilt(
    "Serving a LoRA adapter that has DoRA, biases, embeddings, `modules_to_save` or `alpha_pattern`",
    "An adapter is served as two matrices for each projection. Merge another kind into the "
    "checkpoint, with PEFT's `merge_and_unload`.",
)


class _Adapter(NamedTuple):
    rank: int  # The highest of its layers'.
    alpha: float
    is_stabilized: bool  # rsLoRA divides `alpha` by the square root of a layer's rank.
    targets: list[str]


def _read(path: Path) -> tuple[dict[str, Any], Mapping[str, Any] | None]:
    """Read an adapter's config, and its weights if they are in the same file, as NxD's are."""
    if path.is_dir():
        file = path / "adapter_config.json"
        return files.parse_object(files.read_text(file, "LoRA config"), f"Invalid LoRA config: {file}"), None
    saved: Any = checkpoints.read_file(path)
    return dict(saved.get("lora_config") or {}), saved.get("state_dict", saved)


def _adapter(path: str) -> _Adapter:
    table, _ = _read(Path(path))
    rank = table.get("r", table.get("lora_rank"))
    alpha = table.get("lora_alpha")
    targets = table.get("target_modules")
    pattern = table.get("rank_pattern")
    ranks: list[Any] = [rank, *(pattern.values() if isinstance(pattern, Mapping) else ())]
    if (
        not all(type(each) is int and 1 <= each <= 2**16 for each in ranks)
        or not isinstance(alpha, int | float)
        or not math.isfinite(alpha)
    ):
        cause = f"its r, {ranks!r:.80}, must be whole numbers, and its lora_alpha, {alpha!r:.80}, a number"
        raise InputError(f"Invalid LoRA adapter: {path}", cause=cause)
    if unbuilt := [name for name in _UNBUILT if table.get(name)] + ["bias"] * (
        table.get("bias", "none") != "none"
    ):
        raise _OTHER_KINDS.error(f"A LoRA adapter with {unbuilt[0]} is not built", cause=f"{path} has it")
    named = targets if isinstance(targets, list) else re.findall(r"\w+_proj", str(targets))
    return _Adapter(max(ranks), alpha, bool(table.get("use_rslora")), named)


def _paths(config: LoraServingConfig) -> dict[str, str]:
    return dict(config.lora_ckpt_paths or {})  # type: ignore[arg-type]


def complete(config: LoraServingConfig) -> None:
    """Take the rank and the layers from the checkpoints, where the config's do not cover them."""
    is_given = config.max_lora_rank is not None and config.target_modules is not None
    # A model that has both, and sharded weights, loads without the checkpoints.
    adapters = [_adapter(path) for path in _paths(config).values() if not is_given or Path(path).exists()]
    config.max_lora_rank = max([config.max_lora_rank or 0, *(each.rank for each in adapters)]) or 16
    targets = {target for each in adapters for target in each.targets}
    if not (config.target_modules and targets <= set(config.target_modules)):
        config.target_modules = sorted(targets) or _DEFAULT_TARGETS


def add_adapters(model: nn.Module, config: LoraServingConfig) -> None:
    complete(config)
    is_target = partial(projection.matches_any, parts=config.target_modules)
    for _, layer in projection.served(model, is_target):
        layer.add_adapters(config.max_loras, config.max_lora_rank or 0)


def _factors(path: str) -> dict[str, Tensor]:
    _, state = _read(Path(path))
    if state is None:
        file = next((Path(path, name) for name in _WEIGHT_FILES if Path(path, name).exists()), None)
        if file is None:
            cause = f"it holds none of {', '.join(_WEIGHT_FILES)}"
            raise extras.MissingFileError(f"Invalid LoRA adapter: {path}", cause=cause)
        state = checkpoints.read_file(file)
    if other := [key for key in state if "lora_embedding" in key]:
        raise _OTHER_KINDS.error(
            "A LoRA adapter of an embedding is not built", cause=f"{path} holds {other[0]}"
        )
    return {f"{found[1]}.{found[2]}": x for key, x in state.items() if (found := _FACTOR.fullmatch(key))}


def add_weights(state: dict[str, Tensor], config: LoraServingConfig) -> None:
    """Stack the adapters, padded to one rank, with each one's scaling folded into its B matrix."""
    complete(config)
    count, rank = config.max_loras, config.max_lora_rank or 0
    for layer in [key.removesuffix(".weight") for key in state if key.endswith(".weight")]:
        if (
            projection.matches_any(layer, config.target_modules)
            and (weight := state[f"{layer}.weight"]).dim() == 2
        ):
            state[f"{layer}.lora_A"] = torch.zeros(count, rank, weight.shape[1])
            state[f"{layer}.lora_B"] = torch.zeros(count, weight.shape[0], rank)
    for index, path in enumerate(_paths(config).values()):
        adapter = _adapter(path)
        for key, factor in _factors(path).items():
            dim = int(is_second := key.endswith("B"))
            own = min(factor.shape[dim], rank) if factor.dim() == 2 else 0
            place = state[key][index].narrow(dim, 0, own) if key in state and own else None
            if place is None or place.shape != factor.shape:
                cause = f"the model has no place for its {key} of shape {list(factor.shape)}"
                raise InputError(f"The LoRA adapter {path} does not fit the model", cause=cause)
            scaling = adapter.alpha / (math.sqrt(own) if adapter.is_stabilized else own)
            place.copy_(factor.float() * scaling if is_second else factor)


def indices_of(
    adapter_ids: Tensor | Sequence[str | int] | None, count: int, config: LoraServingConfig | None
) -> Tensor:
    """Convert adapter names to indices. With no `adapter_ids`, every sequence gets the first adapter."""
    if adapter_ids is None:
        return torch.zeros(count, dtype=torch.int32)
    names = list(_paths(config)) if config else []
    given = adapter_ids.flatten().tolist() if isinstance(adapter_ids, Tensor) else list(adapter_ids)
    indices = [names.index(each) if each in names else each for each in given]
    if len(indices) != count or not all(
        index in range(config.max_loras if config else 1) for index in indices
    ):
        cause = f"each of the {count} sequences needs one of {names}, or its index"
        raise DeviceValueError(f"Invalid adapter_ids: {given!r:.200}", cause=cause)
    return torch.tensor(indices, dtype=torch.int32)
