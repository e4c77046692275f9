"""Narrow types, quantisation, adapters, and the files that a compiled model is kept in."""

import copy
import json
import shutil

import peft
import pytest
import torch

from localneuron.device import ledger
from localneuron.simulations import current_simulation
from neuronx_distributed_inference.models.config import NeuronConfig
from neuronx_distributed_inference.models.llama.modeling_llama import NeuronLlamaForCausalLM
from neuronx_distributed_inference.models.mixtral.modeling_mixtral import NeuronMixtralForCausalLM
from neuronx_distributed_inference.modules.checkpoint import load_state_dict, save_state_dict_safetensors
from neuronx_distributed_inference.modules.lora_serving import LoraServingConfig
from serving.llm import PROMPT, config_of, generate, greedy, on_cpu, served
from support import ROOT, relative_error

GOLDEN = ROOT / "tests" / "golden" / "nxd_inference_1"


def logits_of(model, **keywords):
    """Those of the prompt's last token, through the cache."""
    model(PROMPT[:, :4], **keywords)
    return model(PROMPT[:, 4:], position_ids=torch.tensor([[4]]), **keywords).logits[:, 0]


def test_bf16_shows_in_the_logits_and_is_updated_in_place(checkpoint, tmp_path):
    reference, folder = checkpoint()
    model = served(folder, tmp_path, torch_dtype="bfloat16", tp_degree=2)
    before = [x.data_ptr() for x in model.traced_model.state_of(1).values()]
    assert 1e-3 < relative_error(logits_of(model), reference(PROMPT).logits[:, -1]) < 1e-1
    state = model.traced_model.state_of(1)
    assert [x.data_ptr() for x in state.values()] == before
    keys = reference(PROMPT, use_cache=True).past_key_values
    keys = keys.layers[0].keys if hasattr(keys, "layers") else keys[0][0]
    # Six heads on two cores: the second has query heads 3 to 5, which read these.
    assert relative_error(state["kv_mgr.past_key_values.0"][:, :, :5], keys[:, [1, 2, 2]]) < 2e-2


@pytest.mark.parametrize(
    ("dtype", "kind", "largest"),
    [
        ("int8", "per_channel_symmetric", 127),
        pytest.param("f8e4m3", "per_tensor_symmetric", 240, marks=pytest.mark.exhaustive),
        pytest.param("f8e5m2", "per_channel_symmetric", 57344, marks=pytest.mark.exhaustive),
    ],
)
def test_a_quantised_model_computes_with_its_quantised_weights(
    checkpoint, tmp_path, monkeypatch, dtype, kind, largest
):
    monkeypatch.setenv("XLA_HANDLE_SPECIAL_SCALAR", "1")
    reference, folder = checkpoint()
    keywords = {"quantized": True, "quantization_dtype": dtype, "quantization_type": kind, "tp_degree": 2}
    config = config_of(
        folder, quantized_checkpoints_path=tmp_path / "q", modules_to_not_convert=["layers.0.mlp"], **keywords
    )
    NeuronLlamaForCausalLM.save_quantized_state_dict(folder, config)
    saved = load_state_dict(tmp_path / "q")
    assert saved["model.layers.0.mlp.up_proj.weight"].dtype == torch.float32
    assert saved["model.layers.1.mlp.up_proj.weight"].float().abs().max() == largest
    restored = copy.deepcopy(reference)
    for name, weight in restored.named_parameters():
        weight.data = (
            saved[name].float() * saved.get(name.replace(".weight", ".scale"), 1)
            if "bias" not in name
            else weight.data
        )
    actual = logits_of(served(folder, tmp_path, config=config))
    assert (
        relative_error(actual, restored(PROMPT).logits[:, -1])
        < 1e-4
        < relative_error(actual, reference(PROMPT).logits[:, -1])
        < 0.7
    )


@pytest.mark.parametrize("release", ["2.24", "2.28"])
def test_an_fp8_cache_needs_its_variable_and_takes_a_quarter(checkpoint, tmp_path, monkeypatch, release):
    monkeypatch.setenv("LOCALNEURON_RELEASE", release)
    reference, folder = checkpoint()
    with pytest.raises(ValueError, match="XLA_HANDLE_SPECIAL_SCALAR=1"):
        served(folder, tmp_path, kv_cache_quant=True)
    monkeypatch.setenv("XLA_HANDLE_SPECIAL_SCALAR", "1")
    model = served(folder, tmp_path, kv_cache_quant=True)
    assert model.traced_model.predicted_bytes()["state"] == 2 * 2 * 3 * 24 * 8
    assert 1e-3 < relative_error(logits_of(model), reference(PROMPT).logits[:, -1]) < 0.5


def test_each_sequence_gets_its_own_lora_adapter(checkpoint, tmp_path):
    (reference, folder), expected = checkpoint(), {}
    for name, rank, targets in (
        ("red", 2, ["q_proj", "v_proj", "o_proj"]),
        ("blue", 4, ["k_proj", "down_proj"]),
    ):
        config = peft.LoraConfig(r=rank, lora_alpha=8, target_modules=targets, init_lora_weights=False)
        adapted = peft.get_peft_model(copy.deepcopy(reference), config)
        adapted.save_pretrained(tmp_path / name)
        expected[name] = greedy(adapted.merge_and_unload())
    adapters = LoraServingConfig(max_loras=2, lora_ckpt_paths={name: tmp_path / name for name in expected})
    model = served(folder, tmp_path, lora_config=adapters, tp_degree=2, batch_size=2)
    actual = generate(model, PROMPT.repeat(2, 1), adapter_ids=["blue", "red"])
    assert torch.equal(actual, torch.cat([expected["blue"], expected["red"]])) and not torch.equal(*actual)
    with pytest.raises(ValueError, match=r"(?s)green.*'blue'"):
        generate(model, adapter_ids=["green"])


def test_a_compiled_model_of_format_1_runs_from_its_saved_shards():
    model = NeuronLlamaForCausalLM(GOLDEN)
    model.load(GOLDEN)
    assert generate(model, max_length=12).tolist() == json.loads((GOLDEN / "expected.json").read_text())
    # Each core books its own share.
    sizes, held = model.traced_model.predicted_bytes(), current_simulation().cores.held
    assert all(
        ledger.usage(core)[ledger.Category.TENSORS] >= sizes["weights"] + sizes["state"] for core in held[:2]
    )
    assert ledger.usage(held[2])[ledger.Category.TENSORS] == 0


@pytest.mark.parametrize(
    ("name", "damage", "text"),
    [
        ("model.pt", None, "Cannot find the compiled model"),
        ("model.pt", lambda data: data[: len(data) // 2], "cut short or damaged"),
        ("model.pt", lambda data: data[:3000] + bytes([data[3000] ^ 1]) + data[3001:], "damaged"),
        ("weights/tp1_sharded_checkpoint.safetensors", None, "Cannot find the checkpoint"),
        ("weights/tp1_sharded_checkpoint.safetensors", lambda data: data[:-9], "damaged or cut short"),
        ("neuron_config.json", lambda data: data[:-9], "not JSON"),
        (
            "neuron_config.json",
            lambda data: data.replace(b'"tp_degree": 2', b'"tp_degree": 1'),
            "does not fit this",
        ),
        (
            "neuron_config.json",
            lambda data: data.replace(b'"seq_len": 16', b'"seq_len": "16"'),
            "seq_len is '16'",
        ),
        ("neuron_config.json", lambda data: data.replace(b'format": 1', b'format": 2'), "has format 2"),
    ],
)
def test_a_damaged_folder_is_named(tmp_path, name, damage, text):
    path = shutil.copytree(GOLDEN, tmp_path / "model") / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises((ValueError, RuntimeError), match=text):
        NeuronLlamaForCausalLM(tmp_path / "model").load(tmp_path / "model")


def test_every_layout_of_a_checkpoint_is_read_and_a_wrong_one_is_named(checkpoint, tmp_path):
    reference, folder = checkpoint()
    state, config = load_state_dict(folder), config_of(folder)
    save_state_dict_safetensors(state, tmp_path / "parts", max_shard_size=20_000)
    (tmp_path / "pickled").mkdir()
    torch.save(state, tmp_path / "pickled" / "pytorch_model.bin")
    assert len(list((tmp_path / "parts").iterdir())) > 3
    for layout in ("parts", "pickled"):
        model = NeuronLlamaForCausalLM(tmp_path / layout, config)
        model.to_cpu()
        assert torch.equal(generate(model, max_length=9), greedy(reference, length=9))
    save_state_dict_safetensors(
        {name: x for name, x in state.items() if "1.mlp" not in name}, tmp_path / "less"
    )
    save_state_dict_safetensors(state | {"lm_head.weight": torch.zeros(7, 48)}, tmp_path / "other")
    for layout, text in (
        ("less", "Missing weight tensor with key layers.1.mlp"),
        ("other", r"\[7, 48\]"),
        ("", "holds none of"),
    ):
        with pytest.raises(ValueError, match=text):
            NeuronLlamaForCausalLM(tmp_path / layout, config).to_cpu()


@pytest.mark.parametrize(
    ("keywords", "error", "text"),
    [
        ({"tp_degree": 4}, ValueError, "degree 1, 2, 8, 16, 32"),
        ({"context_encoding_buckets": [32]}, AssertionError, "above max_context_length=24"),
        ({"quantized": True}, AssertionError, "quantized_checkpoints_path"),
        ({"padding_side": "middle"}, AssertionError, "right, left"),
        ({"attn_cls": "Mine"}, AssertionError, "registered: NeuronLlamaAttention"),
    ],
)
def test_a_bad_setting_is_named_with_the_legal_values(checkpoint, tmp_path, keywords, error, text):
    with pytest.raises(error, match=text):
        served(checkpoint()[1], tmp_path, **keywords)


def test_defaults_and_automatic_buckets_are_the_documented_ones(checkpoint, caplog):
    config = NeuronConfig(max_context_length=100, batch_size=3, mistyped=1)
    assert (config.seq_len, config.max_new_tokens, config.tkg_batch_size, config.torch_dtype) == (
        128,
        28,
        3,
        torch.bfloat16,
    )
    assert "Unexpected keyword arguments" in caplog.text
    folder = checkpoint()[1]
    model = NeuronLlamaForCausalLM(
        folder, config_of(folder, enable_bucketing=True, seq_len=513, max_context_length=64)
    )
    assert [each.neuron_config.buckets for each in model.models] == [[64], [128, 256, 513]]
    with pytest.raises(RuntimeError, match="before load"):
        model(PROMPT)


def test_another_familys_checkpoint_is_named_with_the_weights_that_are_left_out(checkpoint):
    _, folder = checkpoint("qwen2")
    with pytest.warns(UserWarning, match="is a qwen2, and this class computes a llama"):
        model = NeuronLlamaForCausalLM(folder, config_of(folder))
    with pytest.warns(UserWarning, match=r"(?s)redundant keys.*k_proj.bias.*no place for 6 "):
        model.to_cpu()


@pytest.mark.parametrize(
    ("keywords", "changes", "words"),
    [
        ({"modules_to_not_convert": "lm_head"}, {}, "not a list of names"),
        ({"on_device_sampling_config": True}, {}, "instance of OnDeviceSamplingConfig"),
        ({}, {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "past 16 positions"),
        ({}, {"rope_theta": "500000"}, "rope_theta.*'500000'"),
    ],
)
def test_a_setting_that_would_be_misread_is_named(tmp_path, keywords, changes, words):
    table = {"model_type": "llama", "max_position_embeddings": 16} | changes
    (tmp_path / "config.json").write_text(json.dumps(table))
    with pytest.raises((ValueError, NotImplementedError), match=words):
        NeuronLlamaForCausalLM(tmp_path, config_of(tmp_path, **keywords))


def test_compiling_over_another_model_replaces_its_shards_and_keeps_its_own(checkpoint, tmp_path):
    (_, first), (reference, second) = checkpoint(num_hidden_layers=1), checkpoint(seed=1, num_hidden_layers=1)
    NeuronLlamaForCausalLM(first, config_of(first, tp_degree=2)).shard_weights(tmp_path)
    settings = {"save_sharded_checkpoint": True, "skip_sharding": True, "trace_tokengen_model": False}
    with pytest.warns(match="were another model's"):
        model = served(second, tmp_path, **settings)
    assert relative_error(model(PROMPT).logits[:, -1], reference(PROMPT).logits[:, -1]) < 1e-4
    (shard,) = (tmp_path / "weights").iterdir()
    before = shard.stat().st_ino
    NeuronLlamaForCausalLM(second, config_of(second, **settings)).compile(tmp_path)
    assert shard.stat().st_ino == before


def test_a_mixtures_adapter_may_have_ranks_and_layers_beyond_the_configs(checkpoint, tmp_path):
    reference, folder = checkpoint("mixtral")
    keywords = {"target_modules": ["q_proj", "o_proj"], "rank_pattern": {"o_proj": 6}}
    adapted = peft.get_peft_model(
        copy.deepcopy(reference), peft.LoraConfig(r=2, init_lora_weights=False, **keywords)
    )
    adapted.save_pretrained(tmp_path)
    config = LoraServingConfig(lora_ckpt_paths={"a": tmp_path}, max_lora_rank=2, target_modules=["q_proj"])
    found = on_cpu(folder, NeuronMixtralForCausalLM, lora_config=config)(PROMPT).logits
    exact, plain = (relative_error(found, each(PROMPT).logits[:, -1:]) for each in (adapted, reference))
    assert exact < 1e-4 < plain
