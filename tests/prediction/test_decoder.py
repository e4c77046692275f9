"""The tensor-parallel decoder and its configs, against Hugging Face's own models."""

import json

import pytest
import torch
import transformers as hf

from localneuron.libraries.decoder.config import FAMILIES, read_config
from localneuron.libraries.decoder.group import Group
from localneuron.libraries.decoder.layers import Precision
from localneuron.libraries.decoder.model import Decoder

FP32 = Precision(torch.float32, torch.float32)
TINY = {
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "vocab_size": 50,
}


def weights(model):
    return sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_has_the_weights_of_its_own_model(kind):
    layers = (
        {"attention_types": [[["global"], 2]], "num_layers": 2}
        if kind == "gpt_neo"
        else {"num_hidden_layers": 2}
    )
    config = hf.AutoConfig.for_model(kind, **layers)
    with torch.device("meta"):
        ours, theirs = (
            Decoder(read_config(config), Group(), FP32),
            hf.AutoModelForCausalLM.from_config(config),
        )
    assert weights(ours) == pytest.approx(weights(theirs), rel=0.002)


def loaded(theirs):
    ours = Decoder(read_config(theirs.config), Group(), FP32)
    state = {
        "tokens": theirs.model.embed_tokens.weight,
        "head": theirs.lm_head.weight,
        "norm.weight": theirs.model.norm.weight,
    }
    for i, layer in enumerate(theirs.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        parts = {
            "attention_norm": layer.input_layernorm.weight,
            "mlp_norm": layer.post_attention_layernorm.weight,
            "attention.qkv": torch.cat(
                [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]
            ),
            "attention.output": attention.o_proj.weight,
        }
        if hasattr(mlp, "experts"):
            gate, up = mlp.experts.gate_up_proj.chunk(2, 1)
            parts |= {
                "mlp.router": mlp.gate.weight,
                "mlp.experts.gate": gate,
                "mlp.experts.up": up,
                "mlp.experts.down": mlp.experts.down_proj,
            }
        else:
            parts |= {f"mlp.{name}": getattr(mlp, f"{name}_proj").weight for name in ("gate", "up", "down")}
        state |= {f"layers.{i}.{name}.weight": weight for name, weight in parts.items()}
    ours.load_state_dict(state)
    return ours


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@torch.no_grad()
def test_a_prompt_then_a_token_give_the_models_own_logits(kind):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, num_hidden_layers=2, initializer_range=0.3, **TINY)
    theirs = hf.AutoModelForCausalLM.from_config(config).eval()
    ours, ids, positions = loaded(theirs), torch.randint(50, (2, 7)), torch.arange(7).expand(2, 7)
    expected, caches = theirs(ids, labels=ids), ours.allocate_caches(2, 12)
    for span in (slice(0, 6), slice(6, 7)):
        outputs = ours(ids[:, span], positions[:, span])
        torch.testing.assert_close(outputs[0], expected.logits[:, span.stop - 1], atol=1e-4, rtol=1e-4)
        for cache, index in caches.items():
            cache.copy_(outputs[index])
    torch.testing.assert_close(ours.loss(ids[:, :-1], positions[:, :-1], ids[:, 1:]), expected.loss)


GOOD = {"model_type": "llama", "num_hidden_layers": 2, **TINY}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_from_windows_reads_the_same(tmp_path, encoding):
    text = json.dumps(GOOD | {"_name_or_path": "modèle"}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert read_config(tmp_path) == read_config(tmp_path / "config.json") == read_config(GOOD)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ('{"model_type": "llama",\n}', "line 2"),
        ("[1]", "not a JSON object"),
        ("[" * 10**5, "nested too deeply"),
        ('{"vocab_size": 1, "vocab_size": 2}', "two values"),
        (json.dumps(GOOD | {"model_type": "bert"}), "'bert', is no decoder"),
        (json.dumps(GOOD | {"model_type": None}), "no model_type"),
        (json.dumps(GOOD | {"hidden_size": None}), "it has no hidden_size"),
        (json.dumps(GOOD | {"hidden_size": "32"}), "hidden_size is '32'"),
        (json.dumps(GOOD | {"num_hidden_layers": 10**9}), "from 1 to 4,096"),
        (json.dumps(GOOD | {"vocab_size": float("nan")}), "vocab_size is nan"),
        (json.dumps(GOOD | {"num_key_value_heads": 3}), "do not divide"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_is_named_with_its_cause(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=f"(?s)config.json.*{cause}"):
        read_config(tmp_path)


@pytest.mark.hub
def test_a_name_on_the_hub_is_fetched():
    config = read_config("distilbert/distilgpt2")
    assert (config.layers, config.width, config.mlp_width, config.is_tied) == (6, 768, 3072, True)
