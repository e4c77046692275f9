"""Record one rank's prefill, decode and training graphs on meta tensors, for sizing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from localneuron.compiler.flags import Options
from localneuron.compiler.program import Program
from localneuron.frontends.torch.trace import record
from localneuron.libraries.decoder.config import DecoderConfig
from localneuron.libraries.decoder.kv_cache import Step
from localneuron.libraries.decoder.layout import Layout, Precision
from localneuron.libraries.decoder.model import Decoder
from localneuron.libraries.decoder.projection import quantize
from localneuron.libraries.nxd.grid import recording_as

# The libraries' blockwise experts compute about twice as many tokens as are routed to them.
_layout = partial(Layout, capacity_factor=2, is_blockwise=True)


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


def _integers(count: int, batch: int, tokens: int) -> tuple[Tensor, ...]:
    return tuple(torch.empty(batch, tokens, dtype=torch.int32, device="meta") for _ in range(count))


class _Serving(nn.Module):
    def __init__(self, model: Decoder, batch: int, length: int) -> None:
        super().__init__()
        self.model, self.length = model, length
        shape = batch, model.layers[0].self_attn.num_key_value_heads, length, model.config.head_size
        self.caches = nn.ParameterList(
            torch.empty(shape, dtype=model.layout.dtype) for _ in [*model.layers] * 2
        )

    def forward(self, ids: Tensor, positions: Tensor) -> list[Tensor]:
        rows, is_prefill = torch.arange(len(ids), device=ids.device), ids.shape[1] > 1
        step, last = Step(positions, None, self.length, rows), positions[:, -1] if is_prefill else None
        logits, caches = self.model.serve(ids, step, list(self.caches), is_prefill, last)
        return [logits.to(self.model.layout.dtype), *caches]


def serving_step(
    config: DecoderConfig, degree: int, precision: Precision, options: Options, shape: tuple[int, int, int]
) -> Program:
    """Record prefill or decode. `shape` is the batch, this step's tokens and the KV cache's length."""
    batch, tokens, length = shape
    with recording_as(0, degree):
        with torch.device("meta"):
            model = Decoder(config, _layout(precision.dtype, for_inference=True))
            if precision.weights != precision.dtype:
                quantize(model, precision.weights, per_channel=True, exempt=["lm_head"])
            serving = _Serving(model, batch, length)
        aliases = {cache: index for index, cache in enumerate(serving.caches, 1)}
        return record(serving, _integers(2, batch, tokens), options, aliases, separate_weights=True)


def training_step(
    config: DecoderConfig, degree: int, precision: Precision, options: Options, shape: tuple[int, int]
) -> Program:
    layout = _layout(precision.dtype, sequence_parallel=shape[1] % degree == 0)
    with recording_as(0, degree):
        with torch.device("meta"):
            model = Decoder(config, layout)
        return record(Gradients(model, model.loss), _integers(3, *shape), options, separate_weights=True)
