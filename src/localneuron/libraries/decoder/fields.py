"""The fields of a Hugging Face config that affect a family's logits. Each is applied or refused.

The decoder sees only the fields that its family has, so it applies none that transformers ignores. Any other
field is refused if the installed transformers reads it, so a field that is new to us is never ignored.
"""

import importlib.util
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from localneuron import differences
from localneuron.libraries import extras

_UNFOLLOWED = differences.NotBuilt(
    "A field of a model's config that transformers reads and the decoder does not, such as `is_causal`, "
    "OPT's `enable_bias` or DBRX's `moe_normalize_expert_weights`",
    "The logits would differ from transformers', so only its default value is accepted.",
)

_ROPE = "rope_parameters rope_scaling rope_theta original_max_position_embeddings"
_SIZES = "hidden_size num_attention_heads num_hidden_layers max_position_embeddings"
_LLAMA = f"{_SIZES} {_ROPE} head_dim hidden_act intermediate_size num_key_value_heads rms_norm_eps"
_QWEN = f"{_LLAMA} layer_types max_window_layers sliding_window use_sliding_window"
_GPT = f"{_SIZES} activation_function layer_norm_epsilon n_embd n_head n_inner n_layer n_positions"
_FOLLOWED = {
    kind: {*names.split(), "model_type", "quantization_config", "tie_word_embeddings", "vocab_size"}
    for kind, names in {
        "bloom": f"{_SIZES} apply_residual_connection_post_layernorm layer_norm_epsilon "
        "n_embed n_head n_layer",
        "dbrx": f"{_SIZES} {_ROPE} attn_config d_model ffn_config max_seq_len n_heads n_layers "
        "clip_qkv ffn_act_fn ffn_hidden_size kv_n_heads moe_num_experts moe_top_k",
        "gpt2": f"{_GPT} scale_attn_by_inverse_layer_idx scale_attn_weights",
        "gpt_neox": f"{_SIZES} {_ROPE} attention_bias hidden_act intermediate_size layer_norm_eps "
        "partial_rotary_factor rotary_emb_base rotary_pct use_parallel_residual",
        "gptj": f"{_GPT} rotary_dim",
        "llama": f"{_LLAMA} attention_bias mlp_bias",
        "mistral": f"{_LLAMA} sliding_window",
        "mixtral": f"{_LLAMA} num_experts_per_tok num_local_experts sliding_window",
        "opt": f"{_SIZES} activation_function ffn_dim",
        "qwen2": _QWEN,
        "qwen3": f"{_QWEN} attention_bias",
    }.items()
}
_FOLLOWED_OF_ROPE = """
    attention_factor beta_fast beta_slow factor high_freq_factor low_freq_factor mscale mscale_all_dim
    original_max_position_embeddings partial_rotary_factor rope_theta rope_type truncate type
""".split()
# transformers reads these only in training, for other heads, or to choose among equal computations.
_INERT = """
    _attn_implementation attention_dropout attn_pdrop classifier_dropout dropout embd_pdrop emb_pdrop
    hidden_dropout init_std initializer_range is_decoder layerdrop moe_jitter_eps moe_loss_weight num_labels
    output_attentions output_hidden_states output_router_logits pad_token_id pretraining_tp problem_type
    reorder_and_upcast_attn resid_pdrop return_dict router_aux_loss_coef router_jitter_noise
    summary_activation summary_first_dropout summary_last_dropout summary_proj_to_labels summary_type
    summary_use_proj use_cache use_return_dict
""".split()
# Only transformers' cache reads these in a family that has no window, and its forward pass does not.
_OF_CACHE = "layer_types", "sliding_window"
# What a config.json implies by leaving a field out, where the families disagree.
_DEFAULTS: dict[str, dict[str, Any]] = {
    **{kind: {"rms_norm_eps": 1e-6} for kind in ("llama", "qwen2", "qwen3")},
    "mistral": {"rms_norm_eps": 1e-6, "sliding_window": 4096},
}

_SHARED_CODE = "cache_utils.py", "masking_utils.py", "modeling_rope_utils.py"
_READ = re.compile(r"""(?:config\.|config, ?["']|rope_parameters\w*(?:\.get\(|\[)["'])(?=(\w+))""")


def followed(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config without the fields that its family does not have."""
    kind = table.get("model_type")
    if not isinstance(kind, str) or kind not in _FOLLOWED:
        return dict(table)
    own = _DEFAULTS.get(kind, {}) | {name: x for name, x in table.items() if name in _FOLLOWED[kind]}
    for name in ("rope_parameters", "rope_scaling") * ("partial_rotary_factor" not in _FOLLOWED[kind]):
        if isinstance(own.get(name), Mapping):
            own[name] = {key: x for key, x in own[name].items() if key != "partial_rotary_factor"}
    return own


@cache
def _read_by_transformers(kind: str) -> set[str]:
    """Find the fields in transformers' source: a forward pass reads some, and an import takes seconds."""
    spec = importlib.util.find_spec("transformers") or extras.transformers().__spec__
    files = (
        Path(str(spec.origin)).parent / name for name in (*_SHARED_CODE, f"models/{kind}/modeling_{kind}.py")
    )
    return {name for file in files for name in _READ.findall(file.read_text(encoding="utf-8"))}


def _flattened(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if name in ("rope_parameters", "rope_scaling") and isinstance(value, Mapping):
            yield from ((key, x) for key, x in value.items() if key not in _FOLLOWED_OF_ROPE)
        elif name in ("attn_config", "ffn_config") and value is not None:
            yield from (value if isinstance(value, Mapping) else vars(value)).items()
        else:
            yield name, value


def _defaults(table: Mapping[str, Any]) -> dict[str, Any]:
    defaults = dict(_flattened(extras.transformers().AutoConfig.for_model(table["model_type"]).to_dict()))
    return defaults | {"is_causal": True, "word_embed_proj_dim": table.get("hidden_size")}


def check_followed(table: Mapping[str, Any]) -> None:
    """Refuse a field that transformers would read and the decoder would not. The family is a built one."""
    kind = table["model_type"]
    unfollowed = _read_by_transformers(kind) - _FOLLOWED[kind] - {*_INERT, *_OF_CACHE, *_FOLLOWED_OF_ROPE}
    for name, value in _flattened(table):
        if name in unfollowed and value != (default := _defaults(table).get(name)):
            raise _UNFOLLOWED.error(
                f"A {kind} with {name}={value!r:.80} is not built",
                cause=f"transformers reads {name}, and the decoder has only what {default!r} gives",
            )
