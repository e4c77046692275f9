"""EAGLE: a fused draft that continues the target's features, which are its last hidden states.

At each position the draft reads that position's feature and the token after it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from localneuron.libraries.decoder.model import one_token
from localneuron.libraries.nxd.layers import ColumnParallelLinear
from localneuron.libraries.nxdi.fused_speculation import NeuronFusedSpecModel, kept_counts
from localneuron.libraries.nxdi.inference_config import InferenceConfig
from localneuron.libraries.nxdi.neuron_config import invalid


class NeuronEagleModel(NeuronFusedSpecModel):
    def __init__(self, config: InferenceConfig) -> None:
        super().__init__(config)
        draft, settings, width = self.draft_model, self.neuron_config, config.hidden_size
        if draft.config.hidden_size != width:
            raise invalid(f"the EAGLE draft's hidden size is {draft.config.hidden_size}, and not {width}")
        has_bias, dtype = getattr(draft.config, "bias", False), draft.neuron_config.torch_dtype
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
        """As its base class, and then the latest features."""
        draft, target, settings = self.draft_model, self.target_model, self.neuron_config

        def step_at(positions: Tensor) -> Any:
            return target.step_of(attention_mask, positions, seq_ids, block_table)

        def drafted(ids: Tensor, features: Tensor, positions: Tensor, caches: list[Tensor]) -> Any:
            step, is_prompt, _ = step_at(positions)
            x = draft.embed(ids, positions)
            return draft.through_layers(
                draft.fc(torch.cat([x, features.to(x.dtype)], -1)), step, caches, is_prompt
            )

        rows, drafts = seq_ids % len(self.latest_features), draft.caches  # Blocks leave the rows unbounded.
        earlier = feature = self.latest_features[rows]
        guesses, places = [input_ids], [position_ids]
        for _ in range(0 if settings.is_prefill_stage else settings.speculation_length - 1):
            feature, drafts = drafted(guesses[-1], feature, (places[-1] - 1).clamp(min=0), drafts)
            guesses.append(draft.whole_logits(feature)[..., : target.vocab_size].argmax(-1).int())
            places.append(places[-1] + 1)
        ids, positions = torch.cat(guesses, 1), torch.cat(places, 1)
        step, is_prompt, last = step_at(positions)
        x, targets = target.through_layers(target.embed(ids, positions), step, target.caches, is_prompt)
        features = target.norm(x)
        logits = target.whole_logits(features if last is None else one_token(features, last))
        logits = logits[..., : target.vocab_size]
        tokens = self.sampler(logits, sampling_params)
        counts = kept_counts(ids, tokens) if last is None else torch.ones_like(tokens)
        # The true features replace the draft's own. The next step rewrites the position whose token wraps.
        _, drafts = drafted(ids.roll(-1, 1), features, positions, drafts)
        latest = one_token(features, counts[:, 0] - 1 if last is None else last).to(earlier.dtype)
        latest = torch.where(attention_mask[:, :1, None].bool(), latest, earlier)
        state = *drafts, *targets, self.latest_features.index_put([rows], latest)
        return [tokens, counts, *[logits][: settings.output_logits], *state]
