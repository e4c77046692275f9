"""transformers and PEFT under `torch.compile`, against the same programs on the CPU."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_NEURONX_NEFF_CACHE_DIR", str(tmp_path / "neffs"))
    torch.compiler.reset()
    torch.neuron.reset_dynamo_metrics()
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", **SIZES, num_attention_heads=4, num_key_value_heads=2)
    config.initializer_range = 0.5
    return AutoModelForCausalLM.from_config(config)


def test_generate_with_a_static_cache_compiles_one_graph(model):
    prompt = {
        "input_ids": torch.randint(3, 64, (2, 5)),
        "attention_mask": torch.ones(2, 5, dtype=torch.int64),
    }
    prompt["attention_mask"][0, :2] = 0
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    expected = model.eval().generate(**prompt, **options)
    moved = {name: x.neuron() for name, x in prompt.items()}
    for _ in range(2):
        found = model.to("neuron").generate(**moved, **options, cache_implementation="static")
        assert found.tolist() == expected.tolist()
    assert len(torch.neuron.get_dynamo_metrics()) == 1


def test_the_trainer_compiles_a_peft_model(model, tmp_path):
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (8, 6))]

    def losses(**options):
        usual = {"max_steps": 4, "learning_rate": 0.03, "logging_steps": 1, "per_device_train_batch_size": 2}
        arguments = TrainingArguments(tmp_path, **usual, save_strategy="no", report_to=[], **options)
        trainer = Trainer(copy.deepcopy(model), arguments, train_dataset=rows)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    found = losses(torch_compile=True)
    assert any("backward" in record.graph_name for record in torch.neuron.get_dynamo_metrics())
    assert found == pytest.approx(losses(use_cpu=True), rel=1e-3)
