"""On-device sampling: greedy, or with top-k, top-p and temperature."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from localneuron.errors import DeviceValueError
from localneuron.libraries.nxdi.neuron_config import NeuronConfig, OnDeviceSamplingConfig

PARAMETERS = 3  # Top-k, top-p and temperature. The graph takes uniform random numbers after them.

PerRow = float | Sequence[float] | Tensor


def prepare_sampling_params(
    batch_size: int, top_k: PerRow = 1, top_p: PerRow = 1.0, temperature: PerRow = 1.0
) -> Tensor:
    """Return [batch, 3] parameters, from one value for all the sequences or one for each."""
    columns = [torch.as_tensor(x, dtype=torch.float32).flatten() for x in (top_k, top_p, temperature)]
    if any(len(column) not in (1, batch_size) for column in columns):
        cause = f"top_k, top_p and temperature have {[len(x) for x in columns]} values for {batch_size} rows"
        raise DeviceValueError("Invalid sampling parameters", cause=cause)
    return torch.stack([column.expand(batch_size) for column in columns], 1)


def validate_sampling_params(params: Tensor, on_device_sampling_config: OnDeviceSamplingConfig) -> None:
    if params.dim() != 2 or params.shape[1] != PARAMETERS:
        cause = f"their shape is {list(params.shape)}, not [batch, 3]"
        raise DeviceValueError("Invalid sampling parameters", cause=cause, fix="Use prepare_sampling_params.")
    most = on_device_sampling_config.global_topk or 2**31
    for top_k, top_p, temperature in params.tolist():
        if top_k != -1 and not (1 <= top_k <= most and top_k % 1 == 0):
            cause = f"top-k is {top_k:g}, and must be -1 or a whole number from 1 to global_topk={most}"
            raise DeviceValueError("Invalid top-k values found", cause=cause)
        if not 0 < top_p <= 1:
            raise DeviceValueError("Invalid top-p values found", cause=f"{top_p:g} is not in (0, 1]")
        if not temperature > 0:
            raise DeviceValueError(
                "Invalid temperature values found", cause=f"{temperature:g} is not above 0"
            )


def is_random(config: OnDeviceSamplingConfig | None) -> bool:
    return config is not None and (config.dynamic or (config.do_sample and config.top_k != 1))


class Sampler(nn.Module):
    def __init__(self, neuron_config: NeuronConfig, do_sample: bool | None = None) -> None:
        super().__init__()
        self.config: Any = neuron_config.on_device_sampling_config
        self.is_random = is_random(self.config) and do_sample is not False

    def forward(self, token_logits: Tensor, sampling_params: Tensor) -> Tensor:
        """Sample [batch, tokens] from logits of [batch, tokens, vocabulary]."""
        if not self.is_random:
            return token_logits.argmax(-1).int()
        count = min(self.config.global_topk or token_logits.shape[-1], token_logits.shape[-1])
        scores, candidates = token_logits.float().topk(count)
        top_k, top_p, temperature = sampling_params[:, None, :PARAMETERS, None].unbind(2)
        is_cut = (torch.arange(count, device=scores.device) >= top_k) & (top_k > 0)
        shares = (scores / temperature).masked_fill(is_cut, -1e30).softmax(-1)
        shares = shares * (shares.cumsum(-1) - shares < top_p)
        totals = shares.cumsum(-1)
        draws = sampling_params[:, PARAMETERS : PARAMETERS + scores.shape[1], None] * totals[..., -1:]
        return candidates.gather(-1, (totals < draws).sum(-1, keepdim=True))[..., 0].int()
