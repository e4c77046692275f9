"""A decoder's data types and parallelism, and the layers that follow from them."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from localneuron.libraries.decoder.config import DecoderConfig
from localneuron.libraries.nxd.layers import (
    ALSO_IN_TRAINING,
    ColumnParallelLinear,
    LayerNorm,
    RowParallelLinear,
)

SEQUENCE = 1  # The dimension of [batch, tokens, width].


class Precision(NamedTuple):
    dtype: torch.dtype
    weights: torch.dtype  # The matrices' type. If it is narrower, they are quantised per channel.


class RMSNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float = 1e-6, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.hidden_size, self.variance_epsilon = hidden_size, eps
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight.to(hidden_states.dtype)
        return functional.rms_norm(hidden_states, weight.shape, weight, self.variance_epsilon)


def mark_partial_gradients(module: nn.Module, is_partial: bool = True) -> Any:
    """Mark replicated weights whose gradients must be summed over the tensor parallel group."""
    for weight in module.parameters():
        vars(weight)["sequence_parallel_enabled"] = is_partial
    return module


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype = torch.float32
    reduce_dtype: torch.dtype | None = None  # The type of all-reduces, if it is not `dtype`.
    for_inference: bool = False  # All ranks then share one graph, and the logits are gathered.
    sequence_parallel: bool = False  # Between its layers, each core holds only its share of the tokens.
    capacity_factor: float | None = None  # It limits each expert's tokens. None drops no token.
    is_blockwise: bool = False  # For sizing: the capacity models the blockwise kernel's padding.
    loss_dtype: torch.dtype = torch.float32
    context_parallel: bool = False  # Each rank holds one contiguous part of the sequence throughout.
    group: Any = None  # The ranks that share a layer, if they are not all the tensor-parallel ones.
    head_parts: tuple[int, ...] = ()  # The part of the heads that each rank holds, if not its own.

    def _keywords(self) -> dict[str, Any]:
        return {
            "dtype": self.dtype,
            "reduce_dtype": self.reduce_dtype,
            "sequence_parallel_enabled": self.sequence_parallel,
            "sequence_dimension": SEQUENCE,
            "pad": ALSO_IN_TRAINING,
            "tensor_model_parallel_group": self.group,
        }

    def column(self, inputs: int, outputs: int, bias: bool, gathers: bool = False) -> ColumnParallelLinear:
        return ColumnParallelLinear(inputs, outputs, bias, gather_output=gathers, **self._keywords())

    def row(self, inputs: int, outputs: int, bias: bool) -> RowParallelLinear:
        return RowParallelLinear(inputs, outputs, bias, input_is_parallel=True, **self._keywords())

    def norm(self, config: DecoderConfig) -> nn.Module:
        family = config.family
        kind = partial(LayerNorm, bias=family.has_norm_biases) if family.has_layer_norm else RMSNorm
        return mark_partial_gradients(
            kind(config.width, config.norm_epsilon, dtype=self.dtype), self.sequence_parallel
        )
