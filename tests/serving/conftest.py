import functools

import pytest
import torch
import transformers as hf

SIZES = {"vocab_size": 101, "hidden_size": 48, "num_hidden_layers": 2, "initializer_range": 0.3}
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 41}
FAMILIES = {
    "bloom": {"n_head": 6},
    "dbrx": {
        "n_heads": 6,
        "d_model": 48,
        "attn_config": {"kv_n_heads": 3, "clip_qkv": 2.0, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 41, "moe_top_k": 2},
    },
    "gpt2": {"n_head": 3, "n_positions": 64},
    "gpt_neox": {"num_attention_heads": 3, "intermediate_size": 40},
    "gptj": {"n_head": 3, "rotary_dim": 8},
    "mistral": HEADS | {"sliding_window": 6, "head_dim": 8},
    "mixtral": HEADS | {"num_local_experts": 4, "head_dim": 8, "intermediate_size": 40},
    "opt": {"num_attention_heads": 3, "ffn_dim": 40, "word_embed_proj_dim": 48, "init_std": 0.3},
    "qwen3": HEADS | {"head_dim": 16},
}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Makes a tiny random model, and gives it with its folder. Its heads and sizes divide by no degree."""

    @functools.cache
    def make(kind="llama", seed=0, **changes):
        torch.manual_seed(seed)
        tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
        config = hf.AutoConfig.for_model(kind, **SIZES | FAMILIES.get(kind, HEADS) | tokens | changes)
        model, folder = hf.AutoModelForCausalLM.from_config(config).eval(), tmp_path_factory.mktemp(kind)
        with torch.no_grad():
            for (
                weight
            ) in model.parameters():  # Biases and norms start as constants, which would hide a mix-up.
                weight += 0.1 * torch.randn_like(weight) * (weight.dim() == 1)
        model.save_pretrained(folder)
        return model, folder

    return make
