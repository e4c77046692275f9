"""The decoder's tensor-parallel MLP and mixture of experts."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from localneuron import differences
from localneuron.libraries.decoder.config import DecoderConfig
from localneuron.libraries.decoder.layout import SEQUENCE, Layout, mark_partial_gradients
from localneuron.libraries.decoder.projection import Projection, columns
from localneuron.libraries.nxd import grid, mappings
from localneuron.libraries.nxd.moe import ACTIVATIONS, run_with_capacity
from localneuron.libraries.nxd.random import ParallelDropout
from localneuron.libraries.nxd.splits import Split

EXPERT_BLOCK = 512  # Tokens. With fewer choices of an expert than this, every expert computes every token.

differences.Harmless(
    "Without a `capacity_factor`, every expert of a served model computes every token of a prompt, so its "
    "predicted TTFT is longer than with the device's blockwise kernel.",
    "real library",
)


def _activation(config: DecoderConfig) -> Callable[[Tensor], Tensor]:
    """Look up the activation. Sizing accepts any, and callers that need values call `check_exact`."""
    return ACTIVATIONS.get(config.activation, functional.gelu)


class Mlp(nn.Module):
    def __init__(self, config: DecoderConfig, layout: Layout) -> None:
        super().__init__()
        sizes = config.width, config.mlp_width, config.has_mlp_biases
        self.gate_proj = layout.column(*sizes) if config.family.is_gated else None
        self.up_proj = layout.column(*sizes)
        self.down_proj = layout.row(config.mlp_width, config.width, config.has_mlp_biases)
        self.act_fn, self.dropout = _activation(config), ParallelDropout(config.mlp_dropout, is_split=True)

    def forward(self, x: Tensor) -> Any:
        if self.gate_proj is None:
            return self.down_proj(self.dropout(self.act_fn(self.up_proj(x))))
        gate, up = columns(x, self.gate_proj, self.up_proj)
        return self.down_proj(self.dropout(self.act_fn(gate) * up))


class MoeMlp(nn.Module):
    """A mixture of experts, in which every rank holds a shard of each expert."""

    def __init__(self, config: DecoderConfig, layout: Layout) -> None:
        super().__init__()
        self.count, self.active, self.layout = config.experts, config.active_experts, layout
        self.group, self.act_fn = grid.current().tensor, _activation(config)

        def experts(dim: int, *shape: int) -> Projection:
            split = Split.even(dim, self.group.size(), config.mlp_width, pad=True)
            layer = Projection((self.count, *shape), split, layout.dtype)
            layer.init_weight_cpu()
            return layer

        self.router = mark_partial_gradients(nn.Linear(config.width, self.count, False, dtype=layout.dtype))
        self.gate_proj, self.up_proj = (experts(1, config.mlp_width, config.width) for _ in range(2))
        self.down_proj = experts(2, config.width, config.mlp_width)

    def _experts(self, x: Tensor, chosen: Tensor | None = None) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x, chosen)) * self.up_proj(x, chosen), chosen)

    def _partial_sum(self, x: Tensor) -> Tensor:
        """Compute this rank's partial sum. A decode step never drops a token."""
        tokens, factor = x.flatten(0, 1), self.layout.capacity_factor
        if x.shape[1] == 1 or (self.layout.is_blockwise and len(tokens) * self.active < EXPERT_BLOCK):
            factor = None
        scores, chosen = self.router(tokens).topk(self.active)
        shares = scores.softmax(-1)
        if not factor and chosen.numel() < self.count:  # Load only the experts that are asked for.
            results = self._experts(tokens.repeat_interleave(self.active, 0)[:, None], chosen.flatten())
            return (results.view(*shares.shape, -1) * shares[..., None]).sum(1)
        gates = shares.new_zeros(len(tokens), self.count).scatter(1, chosen, shares).T
        capacity = math.ceil(chosen.numel() * (factor or self.count) / self.count)
        if factor and self.layout.is_blockwise and (missing := capacity - len(tokens)) >= 0:
            # The kernel computes whole blocks, however few the tokens are.
            padded, gates = functional.pad(tokens, (0, 0, 0, missing)), functional.pad(gates, (0, missing))
            return run_with_capacity(self._experts, padded, gates, gates > 0, capacity)[: len(tokens)]
        if len(tokens) <= capacity:
            return (self._experts(tokens.expand(self.count, -1, -1)) * gates[..., None]).sum(0)
        return run_with_capacity(self._experts, tokens, gates, gates > 0, capacity)

    def forward(self, x: Tensor) -> Tensor:
        if not self.layout.sequence_parallel:
            x = mappings.copy_to_tensor_model_parallel_region(x, self.group)
            return mappings.summed(self._partial_sum(x).view(x.shape), self.group)
        x = mappings.gather_from_sequence_parallel_region(x, SEQUENCE, process_group=self.group)
        term = self._partial_sum(x).view(x.shape)
        return mappings.reduce_scatter_to_sequence_parallel_region(term, SEQUENCE, self.group)
