"""Read a decoder's sizes from a Hugging Face config. No code of the model's is ever run."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from localneuron import files
from localneuron.errors import InputError
from localneuron.libraries.decoder.fields import followed

_FILE = "config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MOST_LAYERS, _MOST_HEADS, _LARGEST_SIZE = 4096, 4096, 2**24


@dataclass(frozen=True)
class Family:
    """The architecture that a `model_type` implies, beyond what its config states."""

    is_gated: bool = True
    has_layer_norm: bool = False  # Else RMS normalisation.
    has_norm_biases: bool = True  # Only layer norms can have biases.
    has_biases: bool = False
    has_qkv_biases: bool = False  # Whatever the other projections have.
    norms_queries: bool = False  # RMSNorm on each head's queries and keys.
    activation: str = "silu"
    learns_positions: bool = False  # Else they are rotary, or ALiBi's.
    has_alibi: bool = False
    is_parallel: bool = False  # Attention and the MLP read one input.
    shares_norm: bool = False  # Attention and the MLP also share one norm.
    has_window: bool = False
    windows_by_layer: bool = False  # Its config says which layers have the window.
    is_tied: bool = False
    head_size: int | None = None
    kv_heads: int | None = None
    experts: int = 0


_LLAMA = Family()
_GEMMA = Family(is_tied=True, head_size=256)
_CLASSIC = Family(is_gated=False, has_layer_norm=True, has_biases=True, activation="gelu_new")
_SIDE_BY_SIDE = replace(_CLASSIC, is_parallel=True, shares_norm=True)
_GPT = replace(_CLASSIC, learns_positions=True, is_tied=True)

FAMILIES = {
    **dict.fromkeys("granite llama olmo olmo2 phi3".split(), _LLAMA),
    **dict.fromkeys("gemma gemma2 gemma3_text".split(), _GEMMA),
    **dict.fromkeys("gpt2 gpt_neo opt".split(), _GPT),
    **dict.fromkeys("codegen gptj phi".split(), _SIDE_BY_SIDE),
    "bloom": replace(_CLASSIC, is_tied=True, has_alibi=True),
    "dbrx": Family(has_layer_norm=True, has_norm_biases=False, experts=4),
    "gpt_neox": replace(_CLASSIC, is_parallel=True),
    "starcoder2": replace(_CLASSIC, is_tied=True),
    "gpt_bigcode": replace(_GPT, kv_heads=1),
    "mistral": Family(kv_heads=8, has_window=True),
    "mixtral": Family(kv_heads=8, experts=8, has_window=True),
    "qwen2": Family(has_qkv_biases=True, has_window=True, windows_by_layer=True),
    "qwen3": Family(head_size=128, norms_queries=True, has_window=True, windows_by_layer=True),
    "qwen3_moe": Family(kv_heads=4, experts=128, norms_queries=True),
    "smollm3": Family(kv_heads=4, is_tied=True),
}


@dataclass(frozen=True)
class DecoderConfig:
    family: Family
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    vocabulary: int
    positions: int | None  # The longest sequence that it was trained for.
    is_tied: bool
    experts: int = 0
    active_experts: int = 0
    norm_epsilon: float = 1e-5
    rope_theta: float = 1e4
    rope_scaling: Mapping[str, Any] = field(default_factory=dict)
    rotary_size: int | None = None  # If it is only the first part of each head.
    position_interpolation: float = 1  # RoPE's positions are divided by it.
    window: int | None = None  # The most positions that a token attends to.
    activation: str = "silu"
    has_attention_biases: bool = False
    has_mlp_biases: bool = False
    kind: str = "llama"
    quantization: str = ""  # The method, if the checkpoint is a quantised one.
    clip_qkv: float | None = None
    layers_without_window: frozenset[int] = frozenset()
    scales_by_head_size: bool = True  # Attention's scores are divided by its square root.
    scales_by_layer: bool = False  # And by the layer's number, from 1.
    adds_to_normed: bool = False  # The residual connections start after the normalisations.
    hidden_dropout: float = 0  # Of the embeddings, and of what is added to the residual stream.
    attention_dropout: float = 0
    mlp_dropout: float = 0  # After the activation.


class _Fields:
    def __init__(self, table: Mapping[str, Any], subject: str) -> None:
        self.table, self.subject = table, subject

    def invalid(self, cause: str, fix: str = "") -> InputError:
        return InputError(self.subject, cause=cause, fix=fix)

    def _present(self, names: str) -> str | None:
        return next((name for name in names.split() if self.table.get(name) is not None), None)

    def optional(self, names: str, most: int = _LARGEST_SIZE) -> int | None:
        if (name := self._present(names)) is None:
            return None
        value = self.table[name]
        if type(value) not in (int, float) or not 1 <= value <= most or value % 1:
            raise self.invalid(f"{name} is {value!r:.80}, which is not a whole number from 1 to {most:,}")
        return int(value)

    def required(self, names: str, most: int = _LARGEST_SIZE) -> int:
        if (value := self.optional(names, most)) is None:
            raise self.invalid(f"it has no {names.split()[0]}", f"Add one of {', '.join(names.split())}.")
        return value

    def real(self, names: str, default: float) -> float:
        if (name := self._present(names)) is None:
            return default
        value = self.table[name]
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(f"{name} is {value!r:.80}, which is not a number above 0")
        return value

    def switch(self, name: str, default: bool) -> bool:
        value = self.table.get(name)
        if value is not None and not isinstance(value, bool):
            raise self.invalid(f"{name} is {value!r:.80}, which is neither true nor false")
        return default if value is None else value

    def nested(self, name: str) -> "_Fields":
        value = self.table.get(name)
        return _Fields(value if isinstance(value, Mapping) else getattr(value, "__dict__", {}), self.subject)


def _family(fields: _Fields) -> Family:
    kind = fields.table.get("model_type")
    if kind is None and "n_embd" in fields.table:  # The form in the Neuron manual's sizing guide.
        return _GPT
    if not isinstance(kind, str) or kind not in FAMILIES:
        cause = (
            f"its model_type, {kind!r:.80}, is no decoder that is known here"
            if kind
            else "it has no model_type"
        )
        fix = f"Known: {', '.join(sorted(FAMILIES))}. For any other model, use localneuron.predict."
        raise fields.invalid(cause, fix)
    family = FAMILIES[kind]
    return replace(
        family,
        is_parallel=family.is_parallel and fields.switch("use_parallel_residual", True),
        kv_heads=family.kv_heads if fields.switch("multi_query", True) else None,
    )


def _from_dbrx(fields: _Fields) -> _Fields:
    """Translate DBRX's config, which has its own names and two nested tables, to the usual fields."""
    attention, mlp = fields.nested("attn_config"), fields.nested("ffn_config")
    # transformers 5 reads only the outer base, which it sets to 10,000 where a checkpoint has the inner one.
    outer = fields.real("rope_theta", fields.nested("rope_parameters").real("rope_theta", 1e4))
    own_theta = outer if outer != 1e4 else None
    usual = {
        "hidden_size": fields.required("d_model"),
        "num_attention_heads": fields.required("n_heads"),
        "num_hidden_layers": fields.required("n_layers"),
        "max_position_embeddings": fields.optional("max_seq_len", 2**31),
        "num_key_value_heads": attention.optional("kv_n_heads") or 1,
        "rope_theta": own_theta or attention.table.get("rope_theta"),
        "intermediate_size": mlp.required("ffn_hidden_size"),
        "num_local_experts": mlp.optional("moe_num_experts"),
        "num_experts_per_tok": mlp.optional("moe_top_k") or 1,
        "hidden_act": mlp.nested("ffn_act_fn").table.get("name"),
    }
    return _Fields({**fields.table, **usual}, fields.subject)


def _windows(fields: _Fields, family: Family, layers: int) -> tuple[int | None, frozenset[int]]:
    """Return the sliding window, and the layers that use full attention instead."""
    window, full = fields.optional("sliding_window", 2**31) if family.has_window else None, frozenset[int]()
    if not window or not family.windows_by_layer:
        return window, full
    if not fields.switch("use_sliding_window", False):
        return None, full
    kinds, first = fields.table.get("layer_types"), fields.table.get("max_window_layers", 28)
    if isinstance(kinds, list):
        full = frozenset(number for number, kind in enumerate(kinds) if kind != "sliding_attention")
    elif type(first) is int:
        full = frozenset(range(min(first, layers)))
    else:
        raise fields.invalid(f"max_window_layers is {first!r:.80}, which is not a whole number")
    return window if len(full) < layers else None, full


def _parse(fields: _Fields) -> DecoderConfig:
    family = _family(fields)
    fields = _from_dbrx(fields) if fields.table.get("model_type") == "dbrx" else fields
    width = fields.required("hidden_size n_embd n_embed")
    heads = fields.required("num_attention_heads n_head num_heads", _MOST_HEADS)
    kv_heads = fields.optional("num_key_value_heads")
    if kv_heads is None:
        kv_heads = heads if "num_key_value_heads" in fields.table else family.kv_heads or heads
    if heads % kv_heads:
        raise fields.invalid(f"its {heads} attention heads do not divide among {kv_heads} key-value heads")
    head_size = fields.optional("head_dim") or family.head_size
    if head_size is None and width % heads:
        raise fields.invalid(f"its hidden size of {width} does not divide among {heads} attention heads")
    mlp_names = "moe_intermediate_size " * bool(family.experts) + "intermediate_size n_inner ffn_dim"
    experts = family.experts and (fields.optional("num_local_experts num_experts", 4096) or family.experts)
    rope, kind = fields.nested("rope_parameters"), str(fields.table.get("model_type") or "gpt2")
    rotated = rope.real("partial_rotary_factor", fields.real("rotary_pct partial_rotary_factor", 1))
    activations = (fields.table.get(name) for name in ("hidden_act", "activation_function"))
    layers = fields.required("num_hidden_layers n_layer num_layers", _MOST_LAYERS)
    window, layers_without_window = _windows(fields, family, layers)
    scaling = dict(fields.nested("rope_scaling").table or rope.table)
    if trained := fields.optional("original_max_position_embeddings", 2**31):
        scaling["original_max_position_embeddings"] = trained
    return DecoderConfig(
        family,
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size or width // heads,
        mlp_width=fields.required(mlp_names) if family.is_gated else fields.optional(mlp_names) or 4 * width,
        vocabulary=fields.required("vocab_size n_vocab"),
        positions=fields.optional("max_position_embeddings n_positions n_ctx", 2**31),
        is_tied=fields.switch("tie_word_embeddings", family.is_tied),
        experts=experts,
        active_experts=experts and fields.required("num_experts_per_tok", experts),
        norm_epsilon=fields.real("rms_norm_eps layer_norm_epsilon layer_norm_eps", 1e-5),
        rope_theta=fields.real("rope_theta rotary_emb_base", rope.real("rope_theta", 1e4)),
        rope_scaling=scaling,
        rotary_size=fields.optional("rotary_dim") or int(min(rotated, 1) * (head_size or width // heads)),
        window=window,
        layers_without_window=layers_without_window,
        activation=next((name for name in activations if isinstance(name, str)), family.activation),
        has_attention_biases=fields.switch("attention_bias", family.has_biases),
        has_mlp_biases=fields.switch("mlp_bias", family.has_biases),
        kind=kind,
        quantization=str(fields.nested("quantization_config").table.get("quant_method", ""))[:80],
        clip_qkv=fields.nested("attn_config").real("clip_qkv", 0) or None,
        scales_by_head_size=fields.switch("scale_attn_weights", True),
        scales_by_layer=fields.switch("scale_attn_by_inverse_layer_idx", False),
        adds_to_normed=fields.switch("apply_residual_connection_post_layernorm", False),
    )


def _located(name: str) -> Path:
    path = Path(name).expanduser()
    if os.path.exists(path) or name.endswith(".json") or not _HUB_NAME.fullmatch(name):
        return path / _FILE if os.path.isdir(path) else path
    subject = f"Cannot find the model {name}"
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        cause = "no file or folder has this name, and huggingface_hub is not installed"
        raise InputError(subject, cause=cause, fix="pip install huggingface_hub, or name a file.") from None
    try:
        return Path(hf_hub_download(name, _FILE))
    except Exception as error:  # Its errors have no common base, and differ between releases.
        answer = next(iter(str(error).strip().splitlines()), type(error).__name__)
        cause = f"no file or folder has this name, and the Hugging Face hub did not give it: {answer}"
        raise InputError(subject, cause=cause, fix="A gated model needs HF_TOKEN.") from None


def read_table(config: Any) -> tuple[Mapping[str, Any], str]:
    """Return a config's fields, and the subject for errors about them."""
    subject = "Invalid config"
    if isinstance(config, str | os.PathLike):
        path = _located(os.fspath(config))
        subject = f"Invalid config: {path}"
        config = files.parse_object(files.read_text(path, "config"), subject)
    elif hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise InputError(subject, cause=f"it is a {type(config).__name__}, not a path, a name or a dict")
    return config, subject


def read_config(config: Any) -> DecoderConfig:
    """Read a config from a file, a folder, a Hugging Face hub name, a dict or a `PretrainedConfig`."""
    if isinstance(config, DecoderConfig):
        return config
    table, subject = read_table(config)
    return _parse(_Fields(followed(table), subject))
