"""Convert a model's layers to the quantised ones that its `NeuronConfig` asks for."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from localneuron import differences
from localneuron.libraries.decoder import projection
from localneuron.libraries.decoder.fp8 import ActivationQuantizer
from localneuron.libraries.decoder.mlp import Mlp
from localneuron.libraries.nxd.layers import ParallelLayer
from localneuron.libraries.nxd.moe import ExpertMLPs
from localneuron.libraries.nxdi.neuron_config import QUANTIZED_DTYPES, NeuronConfig

_KERNEL_BOUND = 1200.0  # Where `quantize_clamp_bound` is not set.
_KERNEL_TILE = 128  # Each core's part of the MLP is padded to a multiple of it.

differences.Matched(
    "The quantised MLP kernel clips the input of each matmul to `quantize_clamp_bound`, and rounds it to fp8 "
    "with a scale for each token on each core. The kernel is private, so this follows its public successor.",
    "inferred",
)
differences.Matched(
    'With `activation_quantization_type="dynamic"`, the tokens at one place of a batch share a scale, so a '
    "sequence's logits depend on the other sequences.",
    "real library",
)


class QuantizedExperts(ParallelLayer):
    """Replaces a matmul of NxD's `ExpertMLPs`, of [experts, inputs, outputs]. The experts share a scale."""

    weight: nn.Parameter
    scale: nn.Parameter

    def __init__(self, layer: Any, dtype: torch.dtype, per_channel: bool) -> None:
        super().__init__(layer.tensor_model_parallel_group, dtype, None)
        shape = (split := layer.splits["weight"]).whole_shape(layer.weight)
        self._declare("weight", shape, split)
        self.dtype, is_sharded = torch.float32, per_channel and split.dim == 2
        self._declare("scale", (1, 1, shape[2]) if per_channel else (1,), split if is_sharded else None)

    def forward(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        weight = self.weight if experts is None else self.weight[experts]
        return (x @ weight.to(x.dtype) * self.scale).to(x.dtype)


def quantize(model: nn.Module, settings: NeuronConfig, exempt: Sequence[str] | None) -> None:
    dtype = QUANTIZED_DTYPES[settings.quantization_dtype]
    per_channel = settings.quantization_type == "per_channel_symmetric"
    bound = None if settings.quantize_clamp_bound == math.inf else settings.quantize_clamp_bound
    for name, layer in projection.served(model, lambda name: not projection.matches_any(name, exempt)):
        owner = model.get_submodule(name.rpartition(".")[0])
        if settings.quantized_mlp_kernel_enabled and isinstance(owner, Mlp):
            layer.quantizer = ActivationQuantizer(bound or _KERNEL_BOUND)
            if owner.up_proj.bias is None:
                layer.pad_shards(_KERNEL_TILE)
        elif settings.activation_quantization_type:
            layer.quantizer = ActivationQuantizer(bound if layer.is_column else None, spans_batch=True)
        layer.quantize(dtype, per_channel)
    for path, experts in list(model.named_modules()):
        for name, stacked in list(experts.mlp_op.items()) if isinstance(experts, ExpertMLPs) else ():
            if not projection.matches_any(f"{path}.mlp_op.{name}", exempt):
                experts.mlp_op[name] = QuantizedExperts(stacked, dtype, per_channel)
