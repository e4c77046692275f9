"""Whole training loops, against the same loop on the CPU."""

import copy

import pytest
import torch
import transformers
from torch import nn

import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from support import EXACT, counted, relative_error

STEPS = 8
TINY = {"vocab_size": 60, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}


class Classifier(nn.Sequential):
    def forward(self, x, labels):
        return nn.functional.cross_entropy(super().forward(x), labels)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 8, padding_idx=0)
        self.lstm = nn.LSTM(8, 12, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(24, 5)

    def forward(self, tokens, labels):
        return nn.functional.cross_entropy(self.head(self.lstm(self.embedding(tokens))[0]).mT, labels)


def mlp():
    model = Classifier(nn.Linear(20, 32), nn.GELU("tanh"), nn.LayerNorm(32), nn.Linear(32, 5))
    return model, lambda: {"x": torch.randn(16, 20), "labels": torch.randint(5, (16,))}


def cnn():
    model = Classifier(
        *(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 8, 3, 2, groups=8, bias=False), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 16, 1)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)),
    )
    return model, lambda: {"x": torch.randn(8, 3, 14, 14), "labels": torch.randint(5, (8,))}


def lstm():
    return Tagger(), lambda: {"tokens": torch.randint(30, (4, 6)), "labels": torch.randint(5, (4, 6))}


def padded_text():
    mask = (torch.arange(10) < torch.randint(4, 11, (4, 1))).long()
    return {"input_ids": torch.randint(1, 60, (4, 10)) * mask, "attention_mask": mask}


def bert():
    config = transformers.BertConfig(
        **TINY, num_hidden_layers=2, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    model = transformers.BertForSequenceClassification(config)
    return model, lambda: {**padded_text(), "labels": torch.randint(2, (4,))}


def llama():
    def batch():
        text = padded_text()
        return {**text, "labels": text["input_ids"].masked_fill(text["attention_mask"] == 0, -100)}

    config = transformers.LlamaConfig(
        **TINY, num_hidden_layers=2, num_key_value_heads=2, tie_word_embeddings=True, use_cache=False
    )
    return transformers.LlamaForCausalLM(config), batch


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.2, momentum=0.9, weight_decay=0.01),
    # A larger eps, since Adam turns the noise in a gradient that should be zero into whole steps.
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01, eps=1e-5),
}


def train(model, make_optimizer, batches, device):
    model = copy.deepcopy(model).to(device).train()
    if hasattr(model, "tie_weights"):
        model.tie_weights()
    optimizer = make_optimizer(model.parameters())
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 2, STEPS)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        result = model(**{name: x.to(device) for name, x in batch.items()})
        loss = getattr(result, "loss", result)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        xm.mark_step()
        losses.append(loss.item())
    return losses, torch.cat([x.cpu().flatten() for x in model.state_dict().values()])


@pytest.mark.parametrize(
    ("job", "optimizer"),
    [
        pytest.param(job, optimizer, marks=() if optimizer == in_ci else pytest.mark.exhaustive)
        for job, in_ci in {mlp: "adamw", cnn: "sgd", lstm: "sgd", bert: "adamw", llama: "adamw"}.items()
        for optimizer in OPTIMIZERS
    ],
)
def test_it_follows_the_cpu_in_at_most_three_graphs(job, optimizer, monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", EXACT)
    model, batch = job()
    batches = [batch(), batch()] * (STEPS // 2)
    expected, expected_state = train(model, OPTIMIZERS[optimizer], batches, "cpu")
    losses, state = train(model, OPTIMIZERS[optimizer], batches, xm.xla_device())
    assert expected[-2] < expected[0]
    assert losses == pytest.approx(expected, rel=1e-4)
    assert relative_error(state, expected_state) < 1e-4
    assert 1 <= counted("CompileTime") <= 3
    assert met.executed_fallback_ops() == ["aten::_local_scalar_dense"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
        ("AdamW", {"foreach": True}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adagrad", {"lr_decay": 0.1}),
        ("Adadelta", {}),
        ("Adamax", {}),
        ("NAdam", {}),
        ("RMSprop", {"centered": True, "momentum": 0.5}),
    ],
)
def test_other_optimizers_take_the_cpus_steps_in_two_graphs(name, options):
    start, grads = torch.randn(5, 3), torch.randn(6, 5, 3)

    def descend(device):
        weight = nn.Parameter(start.clone().to(device))
        optimizer = getattr(torch.optim, name)([weight], lr=0.1, **options)
        for grad in grads:
            weight.grad = grad.clone().to(device)
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.8
            xm.mark_step()
        return weight.detach().cpu() - start

    assert relative_error(descend(xm.xla_device()), descend("cpu")) < 1e-4
    assert 1 <= counted("CompileTime") <= 2
