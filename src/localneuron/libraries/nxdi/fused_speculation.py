"""A draft and its target as one graph.

The target picks its own token at each position, and a drafted token is kept while it is that one. So the
output is the target's, whether it is greedy or sampled.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from localneuron.libraries.nxdi.inference_config import InferenceConfig
from localneuron.libraries.nxdi.sampling import Sampler

# What the draft must have in common with the target, to run in its graph.
_SHARED = """
    batch_size is_block_kv_layout is_prefill_stage kv_cache_batch_size max_length pa_block_size pa_num_blocks
    tp_degree
""".split()


def kept_counts(guesses: Tensor, tokens: Tensor) -> Tensor:
    """[batch, 1]: how many of the target's `tokens` follow only right `guesses`."""
    return 1 + ((guesses[:, 1:] != tokens[:, :-1]).cumsum(1) == 0).sum(1, keepdim=True).int()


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
        """The target's tokens, how many of them count, any logits, and the caches."""

        def advance(model: Any, ids: Tensor, positions: Tensor, caches: list[Tensor]) -> Any:
            return model.advance(ids, attention_mask, positions, seq_ids, block_table, caches)

        drafts, is_prompt = self.draft_model.caches, self.neuron_config.is_prefill_stage
        candidates, positions = [input_ids], [position_ids]
        # The last turn only fills the draft's cache, in case every token is kept.
        for _ in range(1 if is_prompt else self.neuron_config.speculation_length):
            logits, drafts = advance(self.draft_model, candidates[-1], positions[-1], drafts)
            candidates.append(logits.argmax(-1).int())
            positions.append(positions[-1] + 1)
        ids = torch.cat(candidates[:-1], 1)
        logits, targets = advance(
            self.target_model, ids, torch.cat(positions[:-1], 1), self.target_model.caches
        )
        tokens = self.sampler(logits, sampling_params)
        counts = torch.ones_like(tokens) if is_prompt else kept_counts(ids, tokens)
        return [tokens, counts, *[logits][: self.neuron_config.output_logits], *drafts, *targets]
