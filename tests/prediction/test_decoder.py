"""The tensor-parallel decoder and its configs, against Hugging Face's own models."""

import json

import pytest
import torch
import transformers as hf

from localneuron.libraries.decoder.checkpoints import from_hugging_face
from localneuron.libraries.decoder.config import FAMILIES, read_config
from localneuron.libraries.decoder.layout import Layout
from localneuron.libraries.decoder.model import Decoder
from localneuron.libraries.nxd.grid import recording_as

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
    if kind == "dbrx":  # Its model needs a key that its config has no default for.
        layers["attn_config"] = {"rope_theta": 1e4}
    config = hf.AutoConfig.for_model(kind, **layers)
    with torch.device("meta"), recording_as(0, 1):
        ours, theirs = (
            Decoder(read_config(config), Layout()),
            hf.AutoModelForCausalLM.from_config(config),
        )
    assert weights(ours) == pytest.approx(weights(theirs), rel=0.002)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_it_has_the_models_own_loss_and_gradients(kind):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, num_hidden_layers=2, initializer_range=0.3, **TINY)
    theirs, ids = hf.AutoModelForCausalLM.from_config(config).eval(), torch.randint(50, (2, 7))
    with recording_as(0, 1):
        ours = Decoder(read_config(config), Layout())
        ours.load_state_dict(from_hugging_face(dict(theirs.state_dict()), ours.config))
        loss, expected = ours.loss(ids[:, :-1], None, ids[:, 1:]), theirs(ids, labels=ids).loss
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    torch.testing.assert_close(ours.embed_tokens.weight.grad, theirs.model.embed_tokens.weight.grad)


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
