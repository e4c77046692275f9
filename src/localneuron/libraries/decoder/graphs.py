"""Record a decoder's graphs for one core, on meta tensors: a prompt, a further token, and a training step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from localneuron.compiler.flags import Options
from localneuron.compiler.program import Program
from localneuron.frontends.torch.tracing.shapes_only import record
from localneuron.libraries.decoder.config import DecoderConfig
from localneuron.libraries.decoder.group import Group
from localneuron.libraries.decoder.layers import Precision
from localneuron.libraries.decoder.model import Decoder


class Gradients(nn.Module):
    """The forward and backward pass of a model as one function, which gives fp32 gradients."""

    def __init__(self, model: nn.Module, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, *inputs: Any) -> list[Tensor]:
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        gradients: list[Tensor] = []
        # Widened as each arrives, so that no narrow one waits for the end.
        for weight in trained:
            weight.register_hook(lambda gradient: gradients.append(gradient.float()))
        with torch.enable_grad():
            torch.autograd.grad(self.loss(*inputs), trained, allow_unused=True)
        return gradients


def _integers(count: int, batch: int, tokens: int) -> tuple[Tensor, ...]:
    return tuple(torch.empty(batch, tokens, dtype=torch.int32, device="meta") for _ in range(count))


def serving_step(
    config: DecoderConfig, degree: int, precision: Precision, options: Options, shape: tuple[int, int, int]
) -> Program:
    """`shape` is the batch, the tokens of this step, and the length of the cache."""
    batch, tokens, length = shape
    with torch.device("meta"):
        model = Decoder(config, Group(degree), precision)
    aliases = model.allocate_caches(batch, length)
    return record(model, _integers(2, batch, tokens), options, aliases, separate_weights=True)


def training_step(
    config: DecoderConfig, degree: int, precision: Precision, options: Options, shape: tuple[int, int]
) -> Program:
    with torch.device("meta"):
        model = Decoder(config, Group(degree, splits_sequence=shape[1] % degree == 0), precision)
    return record(Gradients(model, model.loss), _integers(3, *shape), options, separate_weights=True)
