"""A training step as one function, so that it can be recorded as one graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Gradients(nn.Module):
    """The forward and backward pass of a model as one function, which gives fp32 gradients."""

    def __init__(self, model: nn.Module, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, *inputs: Any) -> list[Tensor]:
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        gradients: list[Tensor] = []
        # Cast each gradient to fp32 as it arrives, so that its narrow form is freed.
        for weight in trained:
            weight.register_hook(lambda gradient: gradients.append(gradient.float()))
        with torch.enable_grad():
            torch.autograd.grad(self.loss(*inputs), trained, allow_unused=True)
        return gradients
