"""Tensor-parallel grouped-query attention."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from localneuron.libraries.decoder.config import DecoderConfig
from localneuron.libraries.decoder.heads import HeadSplit, assigned, heads_per_core, share
from localneuron.libraries.decoder.kv_cache import LayerKVCache
from localneuron.libraries.decoder.layout import Layout, RMSNorm, mark_partial_gradients
from localneuron.libraries.decoder.projection import columns
from localneuron.libraries.decoder.rotary import RotaryEmbedding, apply_rotary_pos_emb
from localneuron.libraries.nxd import grid, mappings
from localneuron.libraries.nxd.attention import gather_context
from localneuron.libraries.nxd.random import ParallelDropout
from localneuron.libraries.nxd.recomputation import checkpoint
from localneuron.libraries.nxd.splits import mark

# Longer prompts attend block by block and skip the keys ahead, as the libraries' flash attention does.
_LONGEST_UNBLOCKED, _SMALLEST_BLOCK, _MOST_BLOCKS, _KEY_LENGTHS = 4096, 2048, 32, 8


def causal_mask(tokens: Tensor) -> Tensor:
    """Make the causal mask for a tensor whose first two dimensions are the batch and the sequence."""
    places = torch.arange(tokens.shape[1], dtype=torch.int32, device=tokens.device)
    mask = (places <= places[:, None]).expand(len(tokens), 1, -1, -1)
    vars(mask)["is_causal"] = True
    return mask


def _resplit(layer: Any, split: HeadSplit) -> None:
    for name in layer.splits:
        layer.splits[name] = split
        mark(getattr(layer, name), split)
    layer.initialize_weight_and_bias()


class Attention(nn.Module):
    """Self-attention. Call `configure`, or set the whole model's sizes and call `make_projections`."""

    hidden_size: int
    head_dim: int
    num_attention_heads: int
    num_key_value_heads: int  # Of one core, once the projections are made.

    def __init__(self) -> None:
        super().__init__()
        self.rotary_emb: Any = None
        self.q_layernorm: Any = None
        self.k_layernorm: Any = None
        self.alibi_scale: Any = None
        self.clip_qkv: float | None = None
        self.sliding_window: int | None = None
        self.attention_chunk_size: int | None = None  # A token attends only within its own chunk.
        self.attention_dtype: torch.dtype | None = None
        self.score_divisor: float | None = None  # If it is not the square root of a head's size.
        self.score_dropout = ParallelDropout(0, is_split=True)
        self.qkv_bias = self.o_bias = self.context_parallel = False

    def configure(self, config: DecoderConfig, layout: Layout) -> "Attention":
        family = config.family
        self.hidden_size, self.head_dim, self.sliding_window = config.width, config.head_size, config.window
        self.num_attention_heads, self.num_key_value_heads = config.heads, config.kv_heads
        self.qkv_bias = config.has_attention_biases or family.has_qkv_biases
        self.o_bias = config.has_attention_biases
        self.clip_qkv, self.context_parallel = config.clip_qkv, layout.context_parallel
        self.score_dropout.rate = config.attention_dropout
        self.make_projections(layout)
        if family.has_alibi:
            self.alibi_scale = nn.Parameter(torch.empty(self.num_heads), False)
            mark(self.alibi_scale, HeadSplit.of(0, config.heads, self._queries.held, self.num_heads, 1))
        elif not family.learns_positions:
            size = config.rotary_size or config.head_size
            self.rotary_emb = RotaryEmbedding(size, config.positions, config.rope_theta, config.rope_scaling)
            self.rotary_emb.inv_freq /= config.position_interpolation
        if family.norms_queries:
            norms = (RMSNorm(config.head_size, config.norm_epsilon, layout.dtype) for _ in "qk")
            self.q_layernorm, self.k_layernorm = map(mark_partial_gradients, norms)
        return self

    def set_layer_number(self, config: DecoderConfig, number: int) -> None:
        """Apply what differs from layer to layer."""
        by_size = math.sqrt(config.head_size) if config.scales_by_head_size else 1
        self.score_divisor = by_size * (number + 1 if config.scales_by_layer else 1)
        self.sliding_window = None if number in config.layers_without_window else config.window

    def make_projections(self, layout: Layout) -> None:
        group, size, parts = grid.tensor_group(layout.group), self.head_dim, layout.head_parts
        counts = self.num_attention_heads, self.num_key_value_heads, group.size()
        self.num_heads, self.num_key_value_heads = heads_per_core(*counts)
        queries, keys = self.num_heads * size * group.size(), self.num_key_value_heads * size * group.size()
        self.q_proj = layout.column(self.hidden_size, queries, self.qkv_bias)
        self.k_proj = layout.column(self.hidden_size, keys, self.qkv_bias)
        self.v_proj = layout.column(self.hidden_size, keys, self.qkv_bias)
        self.o_proj = layout.row(queries, self.hidden_size, self.o_bias)
        held, self.held_keys = (tuple(own[part] for part in parts) or own for own in assigned(*counts))
        self._queries, self._kv_replicas = HeadSplit.of(0, counts[0], held, self.num_heads, size), None
        if counts[1] % group.size() == 0 and not parts:
            return
        _resplit(self.q_proj, self._queries)
        _resplit(self.o_proj, dataclasses.replace(self._queries, dim=1))
        for layer in (self.k_proj, self.v_proj):
            _resplit(layer, HeadSplit.of(0, counts[1], self.held_keys, self.num_key_value_heads, size))
        if not layout.for_inference:
            self._kv_replicas = _kv_replica_group(group, *counts[:2])

    def _heads(self, x: Tensor, norm: nn.Module | None = None) -> Tensor:
        x = x if self.clip_qkv is None else x.clamp(-self.clip_qkv, self.clip_qkv)
        x = x.unflatten(-1, (-1, self.head_dim))
        return (x if norm is None else norm(x)).transpose(1, 2).to(self.attention_dtype or x.dtype)

    def _sum_replica_gradients(self, weight: Tensor) -> Tensor:
        """Sum the gradients of a replicated key-value head, so that its copies stay equal in training."""
        is_copy = any(weight is own for layer in (self.k_proj, self.v_proj) for own in layer.parameters())
        return mappings.copy_to_tensor_model_parallel_region(weight, self._kv_replicas) if is_copy else weight

    def project(self, x: Tensor) -> Any:
        """Return the queries, keys and values."""
        layers = self.q_proj, self.k_proj, self.v_proj
        return columns(x, *layers, through=self._sum_replica_gradients if self._kv_replicas else None)

    def rotated_heads(
        self, projected: Sequence[Tensor], positions: Tensor | None, rotation: tuple[Any, Any]
    ) -> tuple[Tensor, Tensor, Tensor, tuple[Any, Any]]:
        """Split the queries, keys and values into [batch, heads, tokens, size], and apply RoPE."""
        q, k, v = map(self._heads, projected, (self.q_layernorm, self.k_layernorm, None))
        if self.rotary_emb is not None:
            rotation = self.rotary_emb(v, positions) if any(x is None for x in rotation) else rotation
            q, k = apply_rotary_pos_emb(q, k, *rotation)
        return q, k, v, rotation

    def output(self, mixed: Tensor, dtype: torch.dtype) -> Tensor:
        """Merge the heads of [batch, KV heads, queries of each, tokens, size], and project them."""
        return self.o_proj(mixed.flatten(1, 2).transpose(1, 2).flatten(2).to(dtype))

    def attend(
        self,
        x: Tensor,
        mask: Tensor | None,
        positions: Tensor | None,
        past: LayerKVCache | None,
        rotation: tuple[Any, Any] = (None, None),
    ) -> tuple[Tensor, tuple[Tensor, Tensor], tuple[Any, Any]]:
        """Return the output, the new keys and values, and RoPE's cos and sin. `mask` is true to attend."""
        q, k, v, rotation = self.rotated_heads(self.project(x), positions, rotation)
        q = q.unflatten(1, (self.num_key_value_heads, -1))
        if past is None:
            mixed = self._prefill_attention(q, k, v, mask)
        else:
            keys, values = (each.to(q.dtype) for each in past.extend(k, v))
            visible = (past.step.earlier if mask is None else mask.bool()) | past.step.own
            mixed = self._attend(q, keys, values, visible, past.step.positions)
        return self.output(mixed, x.dtype), (k, v), rotation

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, places: Tensor) -> Tensor:
        """Attend with `q` of [batch, KV heads, queries of each, tokens, size], at positions `places`."""
        divisor = self.score_divisor or math.sqrt(q.shape[-1])
        scores = (q.flatten(2, 3) @ k.mT).float().unflatten(2, q.shape[2:4]) / divisor
        keys = torch.arange(k.shape[2], dtype=torch.int32, device=q.device)
        if self.alibi_scale is not None:
            scores = scores + self.alibi_scale.view(*q.shape[1:3], 1, 1) * keys
        if mask is not None:
            scores = torch.where(mask.bool().unsqueeze(2), scores, -1e30)
        if self.sliding_window and self.sliding_window < len(keys):
            scores = torch.where(keys > places[:, None, None, :, None] - self.sliding_window, scores, -1e30)
        if (chunk := self.attention_chunk_size) and chunk < len(keys):
            scores = torch.where(keys >= (places - places % chunk)[:, None, None, :, None], scores, -1e30)
        return (self.score_dropout(scores.softmax(-1)).to(v.dtype).flatten(2, 3) @ v).view(q.shape)

    def _prefill_attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        tokens, first = k.shape[2], 0
        if self.context_parallel:
            first, k, v = grid.current().context.rank() * tokens, gather_context(k, 2), gather_context(v, 2)
        places = torch.arange(first, first + tokens, dtype=torch.int32, device=q.device)[None]
        return self.attend_in_blocks(q, k, v, mask, places, first)

    def attend_in_blocks(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, places: Tensor, first: int
    ) -> Tensor:
        """Attend with a prompt's consecutive tokens at `places`, which begin no later than `first`."""
        if not getattr(mask, "is_causal", False):
            return self._attend(q, k, v, mask, places)

        def attend_causally(q: Tensor, k: Tensor, v: Tensor, places: Tensor) -> Tensor:
            keys = torch.arange(k.shape[2], dtype=torch.int32, device=q.device)
            return self._attend(q, k, v, keys <= places[:, None, :, None], places)

        tokens, step, results = q.shape[3], share(k.shape[2], _KEY_LENGTHS), []
        block = tokens if tokens <= _LONGEST_UNBLOCKED else max(_SMALLEST_BLOCK, share(tokens, _MOST_BLOCKS))
        chunk = self.attention_chunk_size if not first else None
        if chunk:  # A block is then a number of whole chunks, and needs no earlier keys.
            block, step = share(tokens, chunk * _MOST_BLOCKS) * chunk, 1
        for start in range(0, tokens, block):
            end, skipped = start + block, start if chunk else 0
            seen = slice(skipped, share(first + end, step) * step)
            own = places[:, start:end] - skipped if skipped else places[:, start:end]
            parts = q[:, :, :, start:end], k[:, :, seen], v[:, :, seen], own
            # Training keeps no scores, and computes them again.
            results.append(
                checkpoint(attend_causally, *parts) if q.requires_grad else attend_causally(*parts)
            )
        return torch.cat(results, 3)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_value: LayerKVCache | None = None,
        **kwargs: Any,
    ) -> Any:
        return self.attend(hidden_states, attention_mask, position_ids, past_key_value)[:2]


def _kv_replica_group(group: Any, heads: int, kv_heads: int) -> Any:
    """Return the group of the ranks that hold the same key-value head."""
    if heads % group.size() or group.size() % kv_heads:
        legal = [n for n in range(1, heads + 1) if heads % n == 0 and 0 in (kv_heads % n, n % kv_heads)]
        raise grid.Refusal(
            f"{heads} attention heads with {kv_heads} key-value heads are not divisible by {group.size()}",
            cause="only inference pads heads",
            fix=f"Use a degree among {', '.join(map(str, legal))}.",
        )
    copies = group.size() // kv_heads
    runs = (ranks[start : start + copies] for ranks in group.mesh for start in range(0, len(ranks), copies))
    return dataclasses.replace(group, mesh=tuple(runs))
