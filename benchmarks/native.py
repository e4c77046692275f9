"""Time eager training on the `neuron` device against the CPU's own eager time.

python benchmarks/native.py [eager]
"""

import copy
import os
import sys
from functools import partial
from pathlib import Path

from harness import THREADS, Targets, main, race, ratio, seconds

os.environ["LOCALNEURON_RELEASE"] = "2.33"

import torch
import transformers


def _llama(width: int, length: int) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    config = transformers.LlamaConfig(
        vocab_size=8 * width, hidden_size=width, intermediate_size=3 * width, num_hidden_layers=4,
        num_attention_heads=4,
    )  # fmt: skip
    ids = torch.randint(8 * width, (8, length))
    return transformers.LlamaForCausalLM(config), {"input_ids": ids, "labels": ids}


def _resnet() -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    config = transformers.ResNetConfig(
        depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=10
    )
    batch = {"pixel_values": torch.randn(16, 3, 64, 64), "labels": torch.randint(10, (16,))}
    return transformers.ResNetForImageClassification(config), batch


# With the most that a step may take. The tiny model's is all the cost of dispatch, and has no target.
SUBJECTS = {
    "Llama, 4 layers of 768, 8 x 128 tokens": (partial(_llama, 768, 128), 1.25),
    "Llama, 4 layers of 256, 8 x 128 tokens": (partial(_llama, 256, 128), 1.25),
    "ResNet-18, 16 images of 64 x 64": (_resnet, 1.25),
    "Llama, 4 layers of 32, 8 x 16 tokens": (partial(_llama, 32, 16), float("inf")),
}


def _stepper(model: torch.nn.Module, batch: dict[str, torch.Tensor], device: str):
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> float:
        loss = model(**{name: x.to(device) for name, x in batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def eager(targets: Targets, _: Path) -> None:
    torch.set_num_threads(THREADS)
    for name, (make, limit) in SUBJECTS.items():
        subject = make()
        steps = {device: _stepper(*subject, device) for device in ("cpu", "neuron")}
        first = {device: seconds(step) for device, step in steps.items()}
        times = race(steps, rounds=5, calls=2)
        targets.at_most(f"{name}: a step, against the CPU", ratio(times["neuron"], times["cpu"]), limit)
        targets.at_most(f"{name}: added to the first step", first["neuron"] - first["cpu"], 2, "s")


if __name__ == "__main__":
    sys.exit(main({"eager": eager}))
