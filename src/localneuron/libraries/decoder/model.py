"""A decoder-only language model, sharded for one tensor-parallel rank.

`checkpoints` lists the families whose values it has. For the others it has the right sizes and structure.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from localneuron.libraries.decoder.attention import Attention, causal_mask
from localneuron.libraries.decoder.config import DecoderConfig
from localneuron.libraries.decoder.kv_cache import LayerKVCache, Step
from localneuron.libraries.decoder.layout import SEQUENCE, Layout, mark_partial_gradients
from localneuron.libraries.decoder.mlp import Mlp, MoeMlp
from localneuron.libraries.nxd import grid, mappings
from localneuron.libraries.nxd.layers import ALSO_IN_TRAINING, ParallelEmbedding
from localneuron.libraries.nxd.random import ParallelDropout
from localneuron.libraries.nxd.vocab_parallel import parallel_cross_entropy

IGNORED = -100  # The label of a token that has no loss.


def select_token(x: Tensor, places: Tensor) -> Tensor:
    """Pick one token from each sequence, giving [batch, 1, width]."""
    return x[torch.arange(len(x), device=x.device), places][:, None]


class Layer(nn.Module):
    def __init__(self, config: DecoderConfig, layout: Layout, attention: Attention | None = None) -> None:
        super().__init__()
        self.is_parallel, self.adds_to_normed = config.family.is_parallel, config.adds_to_normed
        self.dropout = ParallelDropout(config.hidden_dropout, layout.sequence_parallel)
        self.input_layernorm = layout.norm(config)
        self.self_attn: Any = attention or Attention().configure(config, layout)
        self.post_attention_layernorm = None if config.family.shares_norm else layout.norm(config)
        self.mlp: nn.Module = (MoeMlp if config.experts else Mlp)(config, layout)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_value: LayerKVCache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Return the new hidden states, and this step's keys and values."""
        normed = self.input_layernorm(hidden_states)
        attended = self.self_attn(normed, attention_mask, position_ids, past_key_value, **kwargs)
        x = (normed if self.adds_to_normed else hidden_states) + self.dropout(attended[0])
        if self.post_attention_layernorm is not None:
            normed = self.post_attention_layernorm(hidden_states if self.is_parallel else x)
        mixed = self.mlp(normed)
        mixed = self.dropout(mixed[0] if isinstance(mixed, tuple) else mixed)
        return (normed if self.adds_to_normed else x) + mixed, attended[1]


class Stack(nn.Module):
    """The embedding, layers, final norm and LM head, named as in Hugging Face's Llama."""

    embed_tokens: Any
    layers: Any
    norm: Any
    lm_head: Any

    def make_parts(self, config: DecoderConfig, layout: Layout, make_layer: Any = None) -> None:
        family, self.layout = config.family, layout
        self.embed_tokens = ParallelEmbedding(
            config.vocabulary,
            config.width,
            dtype=layout.dtype,
            shard_across_embedding=layout.for_inference,  # The graph then needs no rank.
            pad=ALSO_IN_TRAINING,
            sequence_parallel_enabled=layout.sequence_parallel,
            sequence_dimension=SEQUENCE,
        )
        if family.learns_positions:
            table = nn.Embedding(config.positions or 1, config.width, dtype=layout.dtype)
            self.embed_positions = mark_partial_gradients(table, layout.sequence_parallel)
        if family.has_alibi:
            self.embed_norm = layout.norm(config)
        make_layer = make_layer or (lambda: Layer(config, layout))
        self.layers = nn.ModuleList(make_layer() for _ in range(config.layers))
        for number, layer in enumerate(self.layers):
            layer.self_attn.set_layer_number(config, number)
        self.norm = layout.norm(config)
        self.lm_head = layout.column(
            config.width, config.vocabulary, family.shares_norm, layout.for_inference
        )
        if config.is_tied and (not layout.for_inference or grid.current().tensor.size() == 1):
            self.lm_head.weight = self.embed_tokens.weight

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Embed the tokens at their positions. Floating-point `ids` are the tokens' embeddings already."""
        x = ids if ids.is_floating_point() else self.embed_tokens(ids)
        if hasattr(self, "embed_positions"):
            if self.layout.sequence_parallel:
                positions = self.embed_tokens.tensor_model_parallel_group.local_shard(positions, SEQUENCE)
            x = x + self.embed_positions(positions.clamp(max=len(self.embed_positions.weight) - 1))
        return self.embed_norm(x) if hasattr(self, "embed_norm") else x

    def run_layers(
        self,
        x: Tensor,
        step: Step,
        caches: Sequence[Tensor],
        is_prefill: bool,
        before_layer: Callable[[int, Tensor], Tensor] | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the hidden states and the new KV caches. Prefill starts at position 0, and reads none."""
        causal = causal_mask(x)
        mask, own = (causal, None) if is_prefill else (step.earlier, causal)
        new: list[Tensor] = []
        for number, layer in enumerate(self.layers):
            past = LayerKVCache(step, caches[2 * number : 2 * number + 2], x.dtype)
            outputs = layer(
                before_layer(number, x) if before_layer else x,
                attention_mask=mask,
                position_ids=step.positions,
                past_key_value=None if is_prefill else past,
                active_mask=own,
            )
            if not past.is_extended:
                past.write(*outputs[1])
            x, new = outputs[0], [*new, *past.caches]
        return x, new

    def gathered_logits(self, normed: Tensor) -> Tensor:
        logits = self.lm_head(normed)
        if not getattr(self.lm_head, "gather_output", True):
            logits = mappings.gather_from_tensor_model_parallel_region(
                logits, self.lm_head.tensor_model_parallel_group
            )
        return logits.float()

    def serve(
        self, ids: Tensor, step: Step, caches: Sequence[Tensor], is_prefill: bool, last: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the logits and the new KV caches. `last` picks each sequence's token that needs logits."""
        x, new = self.run_layers(self.embed(ids, step.positions), step, caches, is_prefill)
        return self.gathered_logits(self.norm(x if last is None else select_token(x, last))), new


class Decoder(Stack):
    def __init__(self, config: DecoderConfig, layout: Layout) -> None:
        super().__init__()
        self.config = config
        self.make_parts(config, layout)

    def forward(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        """Return this rank's logits for [batch, tokens] ids, without a KV cache."""
        if positions is None:
            positions = torch.arange(ids.shape[1], device=ids.device).expand(ids.shape)
        x, mask = self.embed(ids, positions), causal_mask(ids)
        for layer in self.layers:
            x = layer(x, mask, positions)[0]
        return self.lm_head(self.norm(x))

    def token_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each token's loss, or 0 if its label is ignored. No rank gathers the whole vocabulary."""
        group, logits = grid.current().tensor, logits.to(self.layout.loss_dtype)
        if self.config.vocabulary % group.size():
            tokens = torch.arange(logits.shape[-1], device=logits.device) + group.rank() * logits.shape[-1]
            logits = logits.masked_fill(tokens >= self.config.vocabulary, -1e30)
        return parallel_cross_entropy(logits, labels) * (labels != IGNORED)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss. With context parallelism, the ranks' results average to it."""
        total, count = self.token_losses(logits, labels).sum(), (labels != IGNORED).sum()
        if self.layout.context_parallel:
            context = grid.current().context
            total, count = total * context.size(), context.all_reduce(count.float())
        return total / count.clamp(min=1)

    def loss(self, ids: Tensor, positions: Tensor | None, labels: Tensor) -> Tensor:
        return self.cross_entropy(self(ids, positions), labels)
