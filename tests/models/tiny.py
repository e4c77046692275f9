"""Any transformers architecture, tiny and random, with inputs to suit it."""

import inspect

import torch
import transformers

from against_eager import randomized

BATCH, LENGTH, VOCABULARY = 2, 12, 99

_SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd n_embed dim emb_dim embed_dim embedding_size d_embed word_embed_proj_dim "
    "pooler_hidden_size output_hidden_size image_size hidden_dim",
    48: "intermediate_size d_ff d_inner ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim dff "
    "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp shared_intermediate_size",
    64: "max_position_embeddings n_positions",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_local_experts num_experts n_routed_experts rotary_dim",
    8: "head_dim d_kv d_head patch_size v_head_dim qk_rope_head_dim qk_nope_head_dim q_lora_rank "
    "kv_lora_rank",
    1: "n_group topk_group first_k_dense_replace",
    6: "sliding_window",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}


def _shrunk(config):
    """The settings that make `config` tiny, and the configurations inside it."""
    settings = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            settings[name] = {"model_type": value.model_type, **_shrunk(value)}
        elif type(value) is int and name in _SIZE_OF and value != 1:
            settings[name] = min(value, _SIZE_OF[name])
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int | list):
            settings[name] = value if isinstance(value, int) and value < 4 else 3
    if getattr(config, "num_key_value_heads", None) == getattr(config, "num_attention_heads", 0):
        settings["num_key_value_heads"] = settings.get("num_attention_heads", 1)
    if "qk_nope_head_dim" in settings:
        settings.pop("head_dim", None)
    if hasattr(config, "_experts_implementation"):
        settings["experts_implementation"] = "batched_mm"  # The default sorts.
    return settings


def _merged(settings, overrides):
    nested = {k: _merged(settings[k], v) for k, v in overrides.items() if isinstance(settings.get(k), dict)}
    return settings | overrides | nested


def tiny_model(class_name, **overrides):
    torch.manual_seed(0)
    kind = getattr(transformers, class_name)
    return randomized(kind(kind.config_class(**_merged(_shrunk(kind.config_class()), overrides))))


def _mask(length, padded):
    mask = torch.ones(BATCH, length, dtype=torch.long)
    if padded:
        mask[0, length * 2 // 3 :] = 0
    return mask


def inputs_for(model, padded, pixels=None, features=None):
    """Fresh keyword arguments. `pixels` and `features` are the shapes of one image and one spectrogram."""
    takes, config, inputs = inspect.signature(model.forward).parameters, model.config, {}
    if "pixel_values" in takes:
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", None) or 64
        sides = (side, side) if isinstance(side, int) else side
        inputs["pixel_values"] = torch.randn(BATCH, *(pixels or (getattr(vision, "num_channels", 3), *sides)))
    if model.main_input_name in ("input_values", "input_features"):
        inputs[model.main_input_name] = audio = torch.randn(BATCH, *(features or (2000,)))
        if audio.dim() == 2 and "attention_mask" in takes:
            inputs["attention_mask"] = _mask(audio.shape[1], padded)
    elif "input_ids" in takes:
        inputs["input_ids"] = torch.randint(4, VOCABULARY, (BATCH, LENGTH))
        if "attention_mask" in takes:
            inputs["attention_mask"] = _mask(LENGTH, padded)
            inputs["input_ids"][inputs["attention_mask"] == 0] = getattr(config, "pad_token_id", None) or 0
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.randint(4, VOCABULARY, (BATCH, 5))
    return inputs


class ByKeyword(torch.nn.Module):
    """A trace passes its inputs by position."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, tuple(names)

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))
