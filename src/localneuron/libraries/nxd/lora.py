"""LoRA for training, on plain and on tensor-parallel layers."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from localneuron import differences
from localneuron.errors import DeviceValueError
from localneuron.libraries.nxd import placement
from localneuron.libraries.nxd.layers import (
    ColumnParallelLinear,
    ParallelEmbedding,
    RowParallelLinear,
    linear_init,
)
from localneuron.libraries.nxd.qkv import GQAQKVColumnParallelLinear

CONFIG_KEY = "lora_config"
_DEFAULT_TARGETS = ("q_proj", "v_proj", "qkv_proj", "query_key_value", "query", "value")
_OF_ADAPTER = "lora_rank lora_alpha lora_dropout bias target_modules use_rslora init_lora_weights".split()

_NO_ADAPTER = differences.Refusal(
    "NxD's LoRA adapts only `nn.Linear`, `nn.Embedding`, `nn.Conv2d`, transformers' `Conv1D` and its own "
    "parallel linear layers. On a `ParallelEmbedding`, a plain run warns and adapts it.",
    "real library",
    fix="Leave that layer out of target_modules.",
    raises=DeviceValueError,
)
_UNBUILT = differences.NotBuilt(
    "NxD's LoRA on a `RowParallelLinear` with `reduce_output=False`",
    "Its adapter would need a sum over the ranks that the layer leaves to its caller.",
)
_TRANSPOSED = "lora_is_transposed"  # A buffer that tells a merge of saved files about a `Conv1D`.


@dataclass
class LoraConfig:
    enable_lora: bool = True
    lora_rank: int = 16
    lora_alpha: float = 32
    lora_dropout: float = 0.0
    bias: str = "none"
    target_modules: list[str] | str | None = None  # Parts of names, or one regular expression.
    use_rslora: bool = False
    init_lora_weights: str = "default"
    modules_to_save: list[str] | None = None
    lora_verbose: bool = False
    load_lora_from_ckpt: bool = False
    lora_save_dir: str | None = None
    lora_load_tag: str | None = None
    save_lora_base: bool = False
    merge_lora: bool = False
    save_lora_config_adapter: bool = True

    def __post_init__(self) -> None:
        choices = {"bias": ("none", "all", "lora_only"), "init_lora_weights": ("default", "gaussian")}
        for name, legal in choices.items():
            if (value := getattr(self, name)) not in legal:
                raise DeviceValueError(f"Invalid {name}: {value!r}", cause=f"it must be one of {legal}")
        if self.lora_rank < 1:
            raise DeviceValueError(f"Invalid lora_rank: {self.lora_rank}", cause="it must be above 0")

    @property
    def scaling(self) -> float:
        return self.lora_alpha / (math.sqrt(self.lora_rank) if self.use_rslora else self.lora_rank)

    def with_adapter_of(self, saved: Mapping[str, Any]) -> "LoraConfig":
        return replace(
            self, **{name: saved[name] for name in (*_OF_ADAPTER, "modules_to_save") if name in saved}
        )


def _is_conv_1d(layer: nn.Module) -> bool:
    """Whether this is transformers' linear layer whose weight is [inputs, outputs], as in GPT-2."""
    return any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__)


def _factors(base: Any, rank: int, init: Any) -> tuple[nn.Module, nn.Module]:
    """Create A and B. The one on the base's sharded side is sharded too, and the other is replicated."""
    weight = next(base.parameters())
    place: dict[str, Any] = {"dtype": weight.dtype, "device": "cpu"}
    sequence = {
        name: getattr(base, name, None) for name in ("sequence_parallel_enabled", "sequence_dimension")
    }

    def whole(inputs: int, outputs: int, fill: Any) -> nn.Module:
        layer = nn.Linear(inputs, outputs, bias=False, **place)
        fill(layer.weight)
        vars(layer.weight)["sequence_parallel_enabled"] = bool(sequence["sequence_parallel_enabled"])
        return layer

    def like(kind: Any, *sizes: Any, fill: Any, copied: str) -> nn.Module:
        options = {name: getattr(base, name) for name in copied.split()}
        return kind(*sizes, init_method=fill, **options, **sequence, **place)

    zeros = nn.init.zeros_
    text, cause = f"Target module {base} is not supported", f"NxD has no adapter for a {type(base).__name__}"
    if isinstance(base, nn.Linear):
        return whole(base.in_features, rank, init), whole(rank, base.out_features, zeros)
    if _is_conv_1d(base):
        return whole(weight.shape[0], rank, init), whole(rank, weight.shape[1], zeros)
    if isinstance(base, nn.Conv2d):
        window = {
            name: getattr(base, name) for name in "kernel_size stride padding dilation padding_mode".split()
        }
        down = nn.Conv2d(base.in_channels, rank, bias=False, **window, **place)
        up = nn.Conv2d(rank, base.out_channels, 1, bias=False, **place)
        init(down.weight), zeros(up.weight)
        return down, up
    if isinstance(base, nn.Embedding):
        return nn.Embedding(base.num_embeddings, rank, **place), whole(rank, base.embedding_dim, zeros)
    if isinstance(base, ParallelEmbedding) and not base.shard_across_embedding:
        _NO_ADAPTER.tolerate(text, cause=cause)
        table = like(ParallelEmbedding, base.num_embeddings, rank, fill=nn.init.normal_, copied="pad")
        return table, whole(rank, base.embedding_dim, zeros)
    if isinstance(base, RowParallelLinear) and base.reduce_output:
        copied = "input_is_parallel stride pad reduce_dtype"
        rows = like(RowParallelLinear, base.input_size, rank, False, fill=init, copied=copied)
        return rows, whole(rank, base.output_size, zeros)
    if isinstance(base, ColumnParallelLinear):
        copied = "gather_output stride pad reduce_dtype"
        columns = like(ColumnParallelLinear, rank, base.output_size, False, fill=zeros, copied=copied)
    elif isinstance(base, GQAQKVColumnParallelLinear):
        copied = "gather_output kv_size_multiplier fuse_qkv reduce_dtype"
        columns = like(GQAQKVColumnParallelLinear, rank, base.output_sizes, False, fill=zeros, copied=copied)
    elif isinstance(base, RowParallelLinear):
        raise _UNBUILT.error(
            "LoRA on this RowParallelLinear is not built", cause="it has reduce_output=False"
        )
    else:
        raise _NO_ADAPTER.error(text, cause=cause)
    return whole(base.input_size, rank, init), columns


class LoraLayer(nn.Module):
    def __init__(self, base_layer: nn.Module, config: LoraConfig) -> None:
        super().__init__()

        def gaussian(weight: Tensor) -> None:
            nn.init.normal_(weight, std=1 / config.lora_rank)

        init = gaussian if config.init_lora_weights == "gaussian" else linear_init
        self.base_layer, self.scaling = base_layer, config.scaling
        is_table = isinstance(base_layer, nn.Embedding | ParallelEmbedding)
        self._names = ("lora_embedding_A", "lora_embedding_B") if is_table else ("lora_A", "lora_B")
        self.lora_dropout = (
            nn.Dropout(config.lora_dropout) if config.lora_dropout and not is_table else nn.Identity()
        )
        for name, factor in zip(self._names, _factors(base_layer, config.lora_rank, init), strict=True):
            if not (weight := next(base_layer.parameters())).is_meta:
                placement.move_model_to_device(factor, weight.device)
            self.add_module(name, factor)
        if _is_conv_1d(base_layer):
            self.register_buffer(
                _TRANSPOSED, torch.ones((), device="cpu" if weight.is_meta else weight.device)
            )

    def __getattr__(self, name: str) -> Any:
        """Fall back to the base layer, since models read a layer's weight and sizes."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "base_layer":
                raise
            return getattr(self.base_layer, name)

    def forward(self, x: Tensor) -> Any:
        down, up = (getattr(self, name) for name in self._names)
        y, change = self.base_layer(x), up(down(self.lora_dropout(x)) * self.scaling)
        if isinstance(change, tuple):
            return tuple(map(torch.add, y, change))
        return (y[0] + change, y[1]) if isinstance(y, tuple) else y + change


def _is_target(path: str, module: nn.Module, targets: Any) -> bool:
    if not any(True for _ in module.parameters(recurse=False)):
        return False
    if isinstance(targets, str):
        return bool(re.fullmatch(targets, path)) or path.endswith(f".{targets}")
    return any(f".{path}".endswith(f".{name}") or name in path.rpartition(".")[2] for name in targets)


def _is_trained(key: str, config: LoraConfig) -> bool:
    if "lora_" in key or any(f".{name}." in f".{key}" for name in config.modules_to_save or ()):
        return True
    is_bias = key.rpartition(".")[2].startswith("bias")
    return is_bias and (config.bias == "all" or (config.bias == "lora_only" and ".base_layer." in key))


def inject(model: nn.Module, config: LoraConfig) -> None:
    """Put adapters on the target modules, and freeze the rest."""
    targets, modules = config.target_modules or _DEFAULT_TARGETS, list(model.named_modules())[1:]
    chosen = [(path, module) for path, module in modules if _is_target(path, module, targets)]
    if not chosen:
        names = sorted({path.rpartition(".")[2] for path, each in modules if list(each.parameters(False))})
        raise DeviceValueError(
            f"Target modules {targets} not found in the base model",
            cause=f"its layers are {', '.join(names)}",
        )
    for path, module in chosen:
        model.set_submodule(path, LoraLayer(module, config))
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(_is_trained(key, config))
    if config.lora_verbose:
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        total = sum(p.numel() for p in model.parameters())
        placement.master_print(
            f"LoRA on {len(chosen)} layers: {trained:,} of a rank's {total:,} parameters train"
        )


def plain_key(key: str) -> str:
    return key.replace(".base_layer.", ".")


def merged(state: Mapping[str, Any], scaling: float) -> dict[str, Any]:
    """Return the base model's state with its adapters merged in. It also works on one rank's shards."""
    result = {plain_key(key): value for key, value in state.items() if "lora_" not in key}
    for key, up in state.items():
        if match := re.fullmatch(r"(.*)\.lora_(embedding_)?B\.(weight\w*)", key):
            path, table, name = match.groups("")
            down = state[f"{path}.lora_{table}A.weight"].cpu().float()
            base, up = result[f"{path}.{name}"].cpu(), up.cpu().float()
            change = down @ up.T if table else up.flatten(1) @ down.flatten(1)
            change = change.T if f"{path}.{_TRANSPOSED}" in state else change
            if change.numel() != base.numel():
                raise DeviceValueError(
                    f"The adapter of {path} cannot be merged", cause="its convolution has groups"
                )
            change = change.view(base.shape)
            result[f"{path}.{name}"] = (base + scaling * change).to(base.dtype)
    return result


def saved_state(state: Mapping[str, Any], config: LoraConfig) -> dict[str, Any]:
    """Return what the config saves: the adapter alone, the adapter and the base, or the two merged."""
    if config.merge_lora:
        return merged(state, config.scaling)
    kept = {plain_key(k): v for k, v in state.items() if config.save_lora_base or _is_trained(k, config)}
    return kept | ({CONFIG_KEY: asdict(config)} if config.save_lora_config_adapter else {})


def completed(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Rename `saved` to the adapted model's keys. A base or an adapter that it lacks comes from `own`."""
    keys = {plain_key(key): key for key in own}
    state = {keys.get(key, key): value for key, value in saved.items() if key != CONFIG_KEY}
    has_adapter = CONFIG_KEY in saved or any("lora_" in key for key in state)
    return {key: value for key, value in own.items() if ("lora_" in key) != has_adapter} | state


class LoraModel(nn.Module):
    def __init__(self, module: nn.Module, config: LoraConfig) -> None:
        super().__init__()
        self.module, self.lora_config = module, config
        inject(module, config)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def get_base_model(self) -> nn.Module:
        return self.module

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return saved_state(self.module.state_dict(*args, **kwargs), self.lora_config)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        return self.module.load_state_dict(completed(state_dict, self.module.state_dict()), strict, assign)


def get_lora_model(model: nn.Module, lora_config: LoraConfig | None) -> nn.Module:
    return LoraModel(model, lora_config) if lora_config and lora_config.enable_lora else model
