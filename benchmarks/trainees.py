"""The training jobs that are measured. Each is one step of AdamW, on the CPU or on the device."""

import os
from collections.abc import Callable

import torch
from torch import nn


def _bert() -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    import transformers
    from subjects import FirstOutput

    model = transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=4))
    return FirstOutput(model), torch.randint(1, 30000, (8, 128)), torch.randint(2, (8,))


def _cnn() -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    blocks = [
        layer
        for inputs, outputs in ((3, 32), (32, 64), (64, 128))
        for layer in (
            nn.Conv2d(inputs, outputs, 3, 1, 1),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
    ]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))
    return model, torch.randn(64, 3, 32, 32), torch.randint(10, (64,))


def trainee(
    name: str, device: str, is_parallel: bool = False, is_compiled: bool = False
) -> Callable[[], float]:
    """A function that takes a step, as a training loop writes it, and gives the loss."""
    torch.manual_seed(0)
    model, inputs, labels = {"bert": _bert, "cnn": _cnn}[name]()
    model.to(device).train()
    if is_parallel and device == "cpu":
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    forward, update = model, optimizer.step
    if is_compiled:
        forward, update = (torch.compile(part, backend="neuron") for part in (forward, update))

    def step() -> float:
        loss = nn.functional.cross_entropy(forward(inputs.to(device)), labels.to(device))
        loss.backward()
        if device == "xla":
            import torch_xla.core.xla_model as xm

            xm.optimizer_step(optimizer)
            optimizer.zero_grad()
            xm.mark_step()
        else:
            update()
            optimizer.zero_grad()
        return loss.item()

    return step


def under(step: Callable[[], float], **variables: str) -> Callable[[], float]:
    """The step, with these variables set, and on built code, and past the two graphs that it starts with."""

    def steady() -> float:
        outer = dict(os.environ)
        os.environ.update(variables, LOCALNEURON_INTERPRETED_STEPS="0")
        try:
            return step()
        finally:
            os.environ.clear()
            os.environ.update(outer)

    steady(), steady()
    return steady
