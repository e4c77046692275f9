"""Chunked prefill: one call holds the next tokens of several sequences, packed into one row."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.libraries.nxdi import wrapper
from localneuron.libraries.nxdi.wrapper import ModelWrapper, Requests, invalid_inputs

differences.Harmless(
    "Chunked prefill runs each prompt's chunk in one graph, and all single tokens in the decode graph, "
    "whatever `tkg_model_enabled` and the tile sizes say. The device packs them into one graph, so outside "
    "vLLM a call that mixes them is predicted to be slower than it is there.",
    "real library",
)


def unpack(
    packed: Tensor, positions: Tensor | None, computed: Tensor | None, full: Tensor | None, longest: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each sequence's tokens as a padded row, its first position, and the one after its last."""
    if len(packed) != 1 or computed is None or full is None or computed.numel() != full.numel():
        raise invalid_inputs(
            "chunked prefill takes one row of tokens, and each sequence's computed_context_lens and "
            "full_context_lens"
        )
    starts, ends = computed.flatten().long(), full.flatten().long()
    counts, given = (ends - starts).tolist(), packed.shape[1]
    if sum(counts) != given or min(counts) < 1 or starts.min() < 0:
        cause = f"there are {given} tokens, to take sequences from {starts.tolist()} to {ends.tolist()}"
        raise invalid_inputs(cause)
    if given > longest:
        raise invalid_inputs(f"the chunk has {given} tokens, and max_context_length is {longest}")
    expected = torch.cat([torch.arange(*span) for span in zip(starts.tolist(), ends.tolist(), strict=True)])
    if positions is not None and not torch.equal(positions[0].long(), expected):
        raise invalid_inputs("position_ids do not run from computed_context_lens to full_context_lens")
    return torch.nn.utils.rnn.pad_sequence(list(packed[0].split(counts)), batch_first=True), starts, ends


def run(prefill: ModelWrapper, decode: ModelWrapper, requests: Requests) -> list[Tensor]:
    """Return the outputs for each sequence's last token."""
    blocks: Any = requests.blocks
    starts, is_chunk = requests.starts, requests.ends - requests.starts > 1
    # A sequence may share a block that another fills in this same call. The one that starts earlier fills it.
    written = blocks.gather(1, starts[:, None] // prefill.neuron_config.pa_block_size)[:, 0]
    is_chunk = is_chunk | torch.isin(written, blocks[is_chunk])
    by_start = starts.argsort(stable=True)
    chunks, singles = by_start[is_chunk[by_start]], (~is_chunk).nonzero()[:, 0]

    def outputs() -> Iterator[list[Tensor]]:
        if len(chunks):
            yield wrapper.run(prefill, requests.part(chunks))
        if len(singles):
            part = requests.part(singles)
            yield wrapper.run(decode, replace(part, ids=part.ids[:, :1]))

    order = torch.cat([chunks, singles]).argsort()
    return [torch.cat(parts)[order] for parts in zip(*outputs(), strict=True)]
