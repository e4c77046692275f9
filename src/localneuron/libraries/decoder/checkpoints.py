"""Convert a Hugging Face state dict to the decoder's parameter names and layouts."""

import math
import re
from collections.abc import Callable

import torch
from torch import Tensor

from localneuron import differences
from localneuron.libraries.decoder.config import DecoderConfig
from localneuron.libraries.decoder.rotary import KNOWN_SCALINGS, scaling_kind
from localneuron.libraries.nxd.moe import ACTIVATIONS

State = dict[str, Tensor]

_UNKNOWN = differences.NotBuilt(
    "Serving a `model_type`, an activation or a rope scaling that the decoder lacks",
    "The built-in models share one decoder, which has a fixed list of each. The error gives the list.",
)

_PREFIX = re.compile(r"^((model|transformer|gpt_neox|decoder)\.)+")
# The decoder's name for each dot-separated part of the families' keys.
_KEY_PARTS = {
    **dict.fromkeys("h blocks".split(), "layers"),
    **dict.fromkeys("wte word_embeddings embed_in".split(), "embed_tokens"),
    "wpe": "embed_positions",
    "word_embeddings_layernorm": "embed_norm",
    **dict.fromkeys("ln_f norm_f".split(), "norm"),
    "embed_out": "lm_head",
    **dict.fromkeys("ln_1 norm_1 self_attn_layer_norm".split(), "input_layernorm"),
    **dict.fromkeys("ln_2 norm_2".split(), "post_attention_layernorm"),
    **dict.fromkeys("attn attention self_attention".split(), "self_attn"),
    **dict.fromkeys("c_attn query_key_value".split(), "qkv"),
    **dict.fromkeys("out_proj dense".split(), "o_proj"),
    **dict.fromkeys("c_fc fc_in dense_h_to_4h w3".split(), "up_proj"),
    **dict.fromkeys("fc_out dense_4h_to_h w2".split(), "down_proj"),
    "w1": "gate_proj",
    "fc1": "mlp.up_proj",
    "fc2": "mlp.down_proj",
    "block_sparse_moe": "mlp",
    "gate": "router",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
}


def _renamed(key: str) -> str:
    key = ".".join(_KEY_PARTS.get(part, part) for part in _PREFIX.sub("", key).split("."))
    key = key.replace("self_attn.c_proj", "self_attn.o_proj").replace("mlp.c_proj", "mlp.down_proj")
    return key.replace(
        "final_layer_norm", "post_attention_layernorm" if key.startswith("layers.") else "norm"
    )


def _split_qkv(state: State, split: Callable[[Tensor], tuple[Tensor, ...]]) -> None:
    for key in [key for key in state if ".qkv." in key]:
        parts = zip("qkv", split(state.pop(key)), strict=True)
        state.update({key.replace(".qkv.", f".{letter}_proj."): x for letter, x in parts})


def _gpt2(state: State, config: DecoderConfig) -> None:
    for key in [key for key, x in state.items() if key.startswith("layers.") and x.dim() == 2]:
        state[key] = state[key].T
    _split_qkv(state, lambda x: x.chunk(3))


def _split_qkv_by_head(state: State, config: DecoderConfig) -> None:
    """Split a fused projection that keeps each head's query, key and value together."""
    _split_qkv(
        state, lambda x: tuple(y.flatten(0, 1) for y in x.unflatten(0, (config.heads, 3, -1)).unbind(1))
    )


def _bloom(state: State, config: DecoderConfig) -> None:
    _split_qkv_by_head(state, config)
    even = 2 ** int(math.log2(config.heads))
    powers = torch.tensor([*range(2, 2 * even + 1, 2), *range(1, 2 * (config.heads - even), 2)])
    state.update(
        {f"layers.{i}.self_attn.alibi_scale": 2 ** (powers * -4 / even) for i in range(config.layers)}
    )


def _gptj(state: State, config: DecoderConfig) -> None:
    """GPT-J rotates adjacent pairs. Reorder its queries and keys for RoPE that rotates the two halves."""
    size = config.rotary_size or config.head_size
    order = [*range(0, size, 2), *range(1, size, 2), *range(size, config.head_size)]
    for key in [key for key in state if re.search(r"\.[qkvo]_proj\.weight$", key)]:
        if re.search(r"\.[qk]_proj", key):
            state[key] = state[key].unflatten(0, (config.heads, -1))[:, order].flatten(0, 1)
        state[key.replace("weight", "bias")] = state[key].new_zeros(config.width)


def _opt(state: State, config: DecoderConfig) -> None:
    if "embed_positions.weight" in state:
        state["embed_positions.weight"] = state["embed_positions.weight"][2:]


def _mixtral(state: State, config: DecoderConfig) -> None:
    for prefix in (f"layers.{number}.mlp." for number in range(config.layers)):
        if (fused := state.pop(f"{prefix}experts.gate_up_proj", None)) is not None:
            state[f"{prefix}gate_proj.weight"], state[f"{prefix}up_proj.weight"] = fused.chunk(2, 1)
            state[f"{prefix}down_proj.weight"] = state.pop(f"{prefix}experts.down_proj")
        for name in ("gate_proj", "up_proj", "down_proj"):
            keys = [f"{prefix}experts.{expert}.{name}.weight" for expert in range(config.experts)]
            if all(key in state for key in keys):
                state[f"{prefix}{name}.weight"] = torch.stack([state.pop(key) for key in keys])


def _dbrx(state: State, config: DecoderConfig) -> None:
    """Unstack DBRX's experts, which are concatenated matrices of [inner, width]."""
    sizes = [heads * config.head_size for heads in (config.heads, config.kv_heads, config.kv_heads)]
    for key in [key for key in state if key.startswith("layers.")]:
        x, key = state.pop(key), key.replace(".norm_attn_norm.", ".").replace(".Wqkv.", ".qkv.")
        if ".ffn.experts.mlp." in key:
            key, x = f"{key.replace('.v1', '.up_proj')}.weight", x.unflatten(0, (config.experts, -1))
            x = x.mT if ".down_proj." in key else x
        state[key.replace(".ffn.experts.", ".").replace(".ffn.router.layer.", ".mlp.router.")] = x
    _split_qkv(state, lambda x: x.split(sizes))


_FAMILIES: dict[str, Callable[[State, DecoderConfig], None] | None] = {
    **dict.fromkeys("llama mistral qwen2 qwen3".split()),
    "bloom": _bloom,
    "dbrx": _dbrx,
    "gpt2": _gpt2,
    "gpt_neox": _split_qkv_by_head,
    "gptj": _gptj,
    "mixtral": _mixtral,
    "opt": _opt,
}


def check_exact(config: DecoderConfig) -> None:
    """Refuse a model that the decoder can size, but whose logits it cannot compute."""
    for what, name, known in (
        ("model_type", config.kind, _FAMILIES),
        ("activation", config.activation, ACTIVATIONS),
        ("rope scaling", scaling_kind(config.rope_scaling), KNOWN_SCALINGS),
    ):
        if name not in known:
            raise _UNKNOWN.error(
                f"The {what} {name!r:.80} is not built", cause=f"these are: {', '.join(sorted(known))}"
            )


def from_hugging_face(state: State, config: DecoderConfig) -> State:
    """Return the converted state dict. It empties `state`, so that no tensor is held twice."""
    renamed = {_renamed(key): state.pop(key) for key in list(state)}
    if rearrange := _FAMILIES[config.kind]:
        rearrange(renamed, config)
    if config.is_tied and "embed_tokens.weight" in renamed:
        renamed.setdefault("lm_head.weight", renamed["embed_tokens.weight"])
    return renamed
