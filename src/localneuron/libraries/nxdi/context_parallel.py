"""Context parallelism: in prefill, each group of cores attends with its own part of the prompt.

A group shards the heads among its few cores, so a core holds a second, larger shard of the projections.
Decode shards them among all of the cores, in an order that gives each a key-value head from its prefill.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from localneuron.libraries.decoder.attention import Attention
from localneuron.libraries.decoder.layout import Layout
from localneuron.libraries.nxd import grid
from localneuron.libraries.nxd.layers import SPMDRank
from localneuron.libraries.nxdi.neuron_config import RULES


def decode_parts(tp_degree: int, cp_degree: int) -> tuple[int, ...]:
    """Return which of `tp_degree` parts of the heads each rank holds in decode."""
    size = tp_degree // cp_degree
    return tuple(rank % size * cp_degree + rank // size for rank in range(tp_degree))


class ContextParallelPrefill(Attention):
    """The projections that prefill uses in place of those of `layer`, which has `kv_heads` in all."""

    def __init__(self, layer: Attention, kv_heads: int, layout: Layout, cp_degree: int) -> None:
        super().__init__()
        world = grid.current().tensor
        size = world.size() // cp_degree
        mesh = tuple(world.ranks[start : start + size] for start in range(0, world.size(), size))
        self.group, self.context = (
            grid.current().connected(replace(world, mesh=own))
            for own in (mesh, tuple(zip(*mesh, strict=True)))
        )
        for name in ("hidden_size", "head_dim", "num_attention_heads", "qkv_bias", "o_bias"):
            setattr(self, name, getattr(layer, name))
        self.num_key_value_heads, self.global_rank = kv_heads, SPMDRank(world.size())
        self.make_projections(replace(layout, group=self.group, head_parts=(*range(size),) * cp_degree))
        pairs = list(zip(self.held_keys, layer.held_keys, strict=True))
        if world.size() % kv_heads or any(own[0] not in held for held, own in pairs):
            raise RULES.error(
                "CP with full TP decode is not supported for these key-value heads",
                cause=f"each core must keep one of its key-value heads for decode, and there are {kv_heads} "
                f"for tp_degree={world.size()} and cp_degree={cp_degree}",
                fix="Make tp_degree a multiple of the number of key-value heads, or set cp_degree=1.",
            )
        self._cached_heads = [held.index(own[0]) for held, own in pairs]

    def attend_for(
        self, layer: Attention, x: Tensor, mask: Tensor | None, positions: Any, rotation: tuple[Any, Any]
    ) -> tuple[Tensor, tuple[Tensor, Tensor], tuple[Any, Any]]:
        """Do what `layer.attend` does for a prompt."""
        rank, tokens = self.global_rank.get_rank(), x.shape[1] // self.context.size()
        first = rank // self.group.size() * tokens
        places = first + torch.arange(tokens, dtype=torch.int32, device=x.device)
        positions = None if positions is None else positions[:, places]
        q, k, v, rotation = layer.rotated_heads(self.project(x[:, places]), positions, rotation)
        k, v = self.context.all_gather(torch.stack([k, v]), 3)
        if mask is not None and not getattr(mask, "is_causal", False):
            mask = mask[:, :, places]
        q = q.unflatten(1, (self.num_key_value_heads, -1))
        mixed = layer.attend_in_blocks(q, k, v, mask, places[None], x.shape[1] - tokens)
        head = torch.tensor(self._cached_heads, dtype=torch.int32, device=x.device)[rank]
        return self.context.all_gather(self.output(mixed, x.dtype), 1), (k[:, head], v[:, head]), rotation
