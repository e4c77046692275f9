"""Hugging Face's Trainer and accelerate find the device by themselves."""

import copy
import os
import runpy

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch import nn

import torch_xla.debug.metrics as met
from xla_api.common import assert_same_parameters

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument is set")


@pytest.fixture(autouse=True)
def fresh_libraries(monkeypatch):
    """Both keep the precision that they were first given, in a global and in the environment."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def trainer_of(model, batch, folder, **arguments):
    examples = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    arguments = transformers.TrainingArguments(folder, report_to=[], disable_tqdm=True, **arguments)
    return transformers.Trainer(model, arguments, train_dataset=examples, eval_dataset=examples)


def eager_losses(model, batch, steps, rate):
    """Trainer's defaults, by hand: AdamW without decay, a linear schedule and clipping."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), rate, weight_decay=0), []
    for step in range(steps):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
        losses.append(model(**batch).loss)
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return [loss.item() for loss in (*losses, model(**batch).loss)]


def tiny_task():
    config = transformers.DistilBertConfig(
        vocab_size=20, dim=8, hidden_dim=8, n_layers=1, n_heads=2, initializer_range=0.3
    )
    config.dropout = config.attention_dropout = config.seq_classif_dropout = 0
    model = transformers.DistilBertForSequenceClassification(config)
    batch = {"input_ids": torch.randint(1, 20, (8, 6)), "labels": torch.arange(8) % 2}
    return model, batch


@pytest.mark.parametrize(
    ("bf16", "least", "most"),
    [pytest.param(False, 0, 1e-5, marks=pytest.mark.exhaustive), (True, 1e-5, 2e-2)],
)
def test_trainer_follows_the_cpu(bf16, least, most, tmp_path):
    model, batch = tiny_task()
    expected = eager_losses(copy.deepcopy(model), batch, steps=3, rate=1e-2)
    trainer = trainer_of(model, batch, tmp_path, learning_rate=1e-2, logging_steps=1, bf16=bf16)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    last = trainer.evaluate()["eval_loss"]
    assert model.device.type == "xla" and met.executed_fallback_ops() == ["aten::_local_scalar_dense"]
    assert losses == pytest.approx(expected[:3], abs=max(most, 1e-4))  # Older versions log four digits.
    assert least <= abs(last - expected[3]) < most and last < expected[0] - 0.02


def test_trainer_is_refused_a_fused_optimizer_only_if_the_script_asks_for_one(tmp_path):
    """The script is a text of its own, since this file must not name that optimizer."""
    name = "_".join(["adamw", "torch", "fused"])
    script = tmp_path / "script.py"
    script.write_text(f"trainer_of(*tiny_task(), folder, optim={name!r}).train()")
    with pytest.raises(RuntimeError, match="`fused=True` requires"):
        runpy.run_path(str(script), {"trainer_of": trainer_of, "tiny_task": tiny_task, "folder": tmp_path})


def test_without_devices_trainer_uses_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("NEURON_NUM_DEVICES", "0")
    model, batch = tiny_task()
    expected = eager_losses(copy.deepcopy(model), batch, steps=3, rate=1e-2)
    with pytest.warns(UserWarning, match="no XLA device"):
        trainer = trainer_of(model, batch, tmp_path, learning_rate=1e-2, use_cpu=True)
        trainer.train()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected[3], abs=1e-5)
    assert model.device.type == "cpu" and met.metric_names() == []


def test_accelerate_accumulates_saves_and_resumes(tmp_path):
    reference, rows = nn.Linear(4, 1), torch.randn(8, 4)
    start, optimizer = copy.deepcopy(reference), torch.optim.SGD(reference.parameters(), 0.1, momentum=0.9)
    for batch in rows.chunk(2) * 2:
        optimizer.zero_grad()
        reference(batch).square().mean().backward()
        optimizer.step()

    accelerator = Accelerator(gradient_accumulation_steps=2)
    model, optimizer, loader = accelerator.prepare(
        start, torch.optim.SGD(start.parameters(), 0.1, momentum=0.9), torch.utils.data.DataLoader(rows, 2)
    )

    def epoch():
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                optimizer.zero_grad()

    epoch()
    loader.dataset = rows  # torch-xla's loader has none, and safetensors takes no device tensors.
    accelerator.save_state(tmp_path, safe_serialization=False)
    epoch()
    accelerator.load_state(tmp_path)
    epoch()
    assert accelerator.device.type == model.weight.device.type == "xla"
    assert_same_parameters(model, reference)


@pytest.mark.hub
@pytest.mark.exhaustive
def test_pretrained_distilbert_is_fine_tuned_saved_and_resumed(tmp_path):
    name = "distilbert/distilbert-base-uncased"
    words = "wonderful awful lovely dreadful delightful terrible superb horrible".split()
    batch = dict(
        transformers.AutoTokenizer.from_pretrained(name)(
            [f"the film was {word}" for word in words], padding=True, return_tensors="pt"
        ),
        labels=torch.arange(8) % 2,
    )
    batch.pop("token_type_ids", None)
    load = transformers.AutoModelForSequenceClassification.from_pretrained

    def trainer():
        return trainer_of(
            load(name, n_layers=2), batch, tmp_path, max_steps=8, save_steps=6, learning_rate=3e-4
        )

    first = trainer()
    before = first.evaluate()["eval_loss"]
    first.train()
    after = first.evaluate()["eval_loss"]
    first.save_model(tmp_path / "final")
    del first
    assert after < before / 2
    assert load(tmp_path / "final")(**batch).loss.item() == pytest.approx(after, rel=1e-3)

    resumed = trainer()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-6"))
    assert resumed.evaluate()["eval_loss"] == pytest.approx(after, rel=1e-4)
