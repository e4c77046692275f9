"""Fused speculative decoding: the draft and the target model in one graph, with or without EAGLE.

The target picks its own token at each position, and a drafted token is kept while it is that one. So the
output is the target's, whether it is greedy or sampled.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from localneuron.libraries.decoder.model import select_token
from localneuron.libraries.nxd.layers import ColumnParallelLinear
from localneuron.libraries.nxdi.inference_config import InferenceConfig
from localneuron.libraries.nxdi.neuron_config import invalid
from localneuron.libraries.nxdi.sampling import Sampler

# What the draft must have in common with the target, to run in its graph.
_SHARED = """
    batch_size is_block_kv_layout is_prefill_stage kv_cache_batch_size max_length pa_block_size pa_num_blocks
    tp_degree
""".split()


def accepted_counts(draft_tokens: Tensor, tokens: Tensor) -> Tensor:
    """Return [batch, 1] counts of the target's `tokens` that follow only accepted draft tokens."""
    return 1 + ((draft_tokens[:, 1:] != tokens[:, :-1]).cumsum(1) == 0).sum(1, keepdim=True).int()


class NeuronFusedSpecModel(nn.Module):
    def __init__(self, config: InferenceConfig) -> None:
        super().__init__()
        fused: Any = config.fused_spec_config
        self.neuron_config, draft = config.neuron_config, copy.deepcopy(fused.draft_config)
        vars(draft.neuron_config).update({name: getattr(self.neuron_config, name) for name in _SHARED})
        self.draft_model, self.target_model = fused.worker_cls(draft), fused.worker_cls(config)
        self.sampler = Sampler(self.neuron_config)

    def aliases(self) -> dict[Tensor, int]:
        caches = *self.draft_model.caches, *self.target_model.caches
        return {cache: index for index, cache in enumerate(caches, 2 + self.neuron_config.output_logits)}

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        position_ids: Tensor,
        seq_ids: Tensor,
        sampling_params: Tensor,
        adapter_ids: Tensor,
        block_table: Tensor | None = None,
    ) -> list[Tensor]:
        """Return the target's tokens, how many of them are accepted, any logits, and the KV caches."""

        def advance(model: Any, ids: Tensor, positions: Tensor, caches: list[Tensor]) -> Any:
            return model.advance(ids, attention_mask, positions, seq_ids, block_table, caches)

        drafts, is_prefill = self.draft_model.caches, self.neuron_config.is_prefill_stage
        candidates, positions = [input_ids], [position_ids]
        # The last draft step only fills the draft's KV cache, in case every token is accepted.
        for _ in range(1 if is_prefill else self.neuron_config.speculation_length):
            logits, drafts = advance(self.draft_model, candidates[-1], positions[-1], drafts)
            candidates.append(logits.argmax(-1).int())
            positions.append(positions[-1] + 1)
        ids = torch.cat(candidates[:-1], 1)
        logits, targets = advance(
            self.target_model, ids, torch.cat(positions[:-1], 1), self.target_model.caches
        )
        tokens = self.sampler(logits, sampling_params)
        counts = torch.ones_like(tokens) if is_prefill else accepted_counts(ids, tokens)
        return [tokens, counts, *[logits][: self.neuron_config.output_logits], *drafts, *targets]


class NeuronEagleModel(NeuronFusedSpecModel):
    """EAGLE's draft reads the target's last hidden state (its feature) and the following token."""

    def __init__(self, config: InferenceConfig) -> None:
        super().__init__(config)
        draft, settings, width = self.draft_model, self.neuron_config, config.hidden_size
        if draft.config.hidden_size != width:
            raise invalid(f"the EAGLE draft's hidden size is {draft.config.hidden_size}, and not {width}")
        has_bias = getattr(draft.config, "fc_bias", getattr(draft.config, "bias", False))
        dtype = draft.neuron_config.torch_dtype
        draft.fc, draft.norm = ColumnParallelLinear(2 * width, width, has_bias, dtype=dtype, pad=True), None
        if not (settings.enable_eagle_draft_input_norm or draft.neuron_config.enable_eagle_draft_input_norm):
            for layer in draft.layers:
                layer.input_layernorm = nn.Identity()
        # Each sequence's feature at the position before its next input.
        latest = torch.empty(
            settings.kv_cache_batch_size, 1, width, dtype=settings.torch_dtype, device="meta"
        )
        self.latest_features = nn.Parameter(latest, False)

    def aliases(self) -> dict[Tensor, int]:
        caches = super().aliases()
        return caches | {self.latest_features: max(caches.values()) + 1}

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        position_ids: Tensor,
        seq_ids: Tensor,
        sampling_params: Tensor,
        adapter_ids: Tensor,
        block_table: Tensor | None = None,
    ) -> list[Tensor]:
        """Return what the base class does, and then the latest features."""
        draft, target, settings = self.draft_model, self.target_model, self.neuron_config

        def step_at(positions: Tensor) -> Any:
            return target.step_of(attention_mask, positions, seq_ids, block_table)

        def drafted(ids: Tensor, features: Tensor, positions: Tensor, caches: list[Tensor]) -> Any:
            step, is_prefill, _ = step_at(positions)
            x = draft.embed(ids, positions)
            return draft.run_layers(
                draft.fc(torch.cat([x, features.to(x.dtype)], -1)), step, caches, is_prefill
            )

        rows, drafts = seq_ids % len(self.latest_features), draft.caches  # Paged rows are unbounded.
        earlier = feature = self.latest_features[rows]
        draft_tokens, places = [input_ids], [position_ids]
        for _ in range(0 if settings.is_prefill_stage else settings.speculation_length - 1):
            feature, drafts = drafted(draft_tokens[-1], feature, (places[-1] - 1).clamp(min=0), drafts)
            draft_tokens.append(draft.gathered_logits(feature)[..., : target.vocab_size].argmax(-1).int())
            places.append(places[-1] + 1)
        ids, positions = torch.cat(draft_tokens, 1), torch.cat(places, 1)
        step, is_prefill, last = step_at(positions)
        x, targets = target.run_layers(target.embed(ids, positions), step, target.caches, is_prefill)
        features = target.norm(x)
        logits = target.gathered_logits(features if last is None else select_token(features, last))
        logits = logits[..., : target.vocab_size]
        tokens = self.sampler(logits, sampling_params)
        counts = accepted_counts(ids, tokens) if last is None else torch.ones_like(tokens)
        # The true features replace the draft's own. The next step rewrites the position whose token wraps.
        _, drafts = drafted(ids.roll(-1, 1), features, positions, drafts)
        latest = select_token(features, counts[:, 0] - 1 if last is None else last).to(earlier.dtype)
        latest = torch.where(attention_mask[:, :1, None].bool(), latest, earlier)
        state = *drafts, *targets, self.latest_features.index_put([rows], latest)
        return [tokens, counts, *[logits][: settings.output_logits], *state]
