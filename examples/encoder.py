"""Trace a BERT classifier for Neuron, save and load it, and compare its logits with the CPU's."""

import tempfile
from pathlib import Path

import torch
from transformers import BertConfig, BertForSequenceClassification

import torch_neuronx

BATCH, LENGTH, VOCABULARY = 4, 128, 1000


def padded_batch(lengths):
    """Random sentences as a tokenizer gives them with `padding="max_length"`."""
    mask = (torch.arange(LENGTH) < torch.tensor(lengths)[:, None]).long()
    return torch.randint(1, VOCABULARY, mask.shape) * mask, mask


torch.manual_seed(0)
config = BertConfig(
    vocab_size=VOCABULARY,
    hidden_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=512,
    num_labels=5,
)
model = BertForSequenceClassification(config).eval()

# Tracing fixes every shape, so each later batch is padded to the example's.
traced = torch_neuronx.trace(model, padded_batch([LENGTH] * BATCH))

with tempfile.TemporaryDirectory() as folder:
    torch.jit.save(traced, Path(folder) / "bert.pt")
    on_neuron = torch.jit.load(Path(folder) / "bert.pt")

# Test on other inputs than the example: a trace can freeze what depended on the example's values.
batch = padded_batch([9, 40, 77, LENGTH])
with torch.no_grad():
    logits, expected = on_neuron(*batch)["logits"], model(*batch).logits

error = (logits - expected).norm() / expected.norm()
print(f"Relative error of the logits: {error:.2%}")
assert error < 0.01  # By default, matmuls round their inputs to bf16.
