"""Medusa: extra heads propose a tree of draft tokens, which the model verifies in one step.

Each node of the tree is written to its own slot of the KV cache, and attends only to its ancestors. The next
step first moves the accepted nodes' keys and values together.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from localneuron.frontends.torch.private import aten
from localneuron.libraries.decoder import projection
from localneuron.libraries.decoder.kv_cache import Step
from localneuron.libraries.decoder.model import select_token
from localneuron.libraries.nxdi.attention import layout_of
from localneuron.libraries.nxdi.inference_config import InferenceConfig
from localneuron.libraries.nxdi.medusa_tree import CANDIDATES

HEADS_FILE = "medusa_heads.pt"


@dataclass(kw_only=True)
class TreeStep(Step):
    """A step whose `positions` go by each node's depth, so that siblings share one."""

    slots: Step  # Where the nodes are written.
    ancestors: Tensor  # [batch, nodes, nodes]. A node counts as its own ancestor.

    @cached_property
    def own(self) -> Tensor:
        nodes = self.ancestors.shape[1]
        node = self.keys - self.positions[:, :1]
        seen = self.ancestors.gather(2, node.clamp(0, nodes - 1).long()[:, None].expand(-1, nodes, -1))
        return (seen.bool() & ((node >= 0) & (node < nodes))[:, None])[:, None]

    def written(self, cache: Tensor, new: Tensor) -> Tensor:
        return self.slots.written(cache, new)


class ResBlock(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.linear = nn.Linear(hidden_size, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return x + functional.silu(self.linear(x))


class NeuronMedusaModel(nn.Module):
    """A model and its heads. Head `i` predicts the token `i + 1` places after the model's own."""

    def __init__(self, model_cls: Callable[..., Any], config: InferenceConfig, **keywords: Any) -> None:
        super().__init__()
        self.neuron_config, self.target_model = config.neuron_config, model_cls(config, **keywords)
        layout, width = layout_of(self.neuron_config), config.hidden_size
        self.heads = [
            nn.Sequential(ResBlock(width), layout.column(width, config.vocab_size, False, True))
            for _ in range(self.neuron_config.num_medusa_heads)
        ]
        for number, head in enumerate(self.heads):
            self.add_module(f"medusa_head_{number}", head)

    def aliases(self) -> dict[Tensor, int]:
        return {cache: index + 1 for cache, index in self.target_model.aliases().items()}

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        position_ids: Tensor,
        seq_ids: Tensor,
        sampling_params: Tensor,
        adapter_ids: Tensor,
        *tree: Tensor,
    ) -> list[Tensor]:
        """Return what the model does, with each head's best tokens before the KV caches.

        A tree comes with the slots of the nodes that were last accepted, their new slots, and its mask.
        """
        model, caches = self.target_model, self.target_model.caches
        step, is_prefill, last = model.step_of(attention_mask, position_ids, seq_ids, None)
        if tree:
            (sources, targets, ancestors), rows = tree, seq_ids[:, None]
            caches = [
                aten.index_put(cache, [rows, None, targets], aten.index(cache, [rows, None, sources]))
                for cache in caches
            ]
            positions = position_ids[:, :1] + ancestors.sum(2, dtype=torch.int32) - 1
            step = TreeStep(positions, None, step.length, seq_ids, slots=step, ancestors=ancestors)
        with projection.using_adapters(adapter_ids):
            x, caches = model.run_layers(model.embed(input_ids, step.positions), step, caches, is_prefill)
            x = model.norm(x if last is None else select_token(x, last))
            logits = model.gathered_logits(x)[..., : model.vocab_size]
        scores = torch.stack([head(x)[..., : model.vocab_size] for head in self.heads], 2)
        candidates = scores.topk(min(CANDIDATES, model.vocab_size)).indices.int()
        return [*model.results(logits, sampling_params), candidates, *caches]
