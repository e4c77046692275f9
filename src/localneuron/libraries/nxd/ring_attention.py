"""`nki_ring_attn_func`: attention over a sequence of which each context-parallel rank has one run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from localneuron.errors import DeviceValueError
from localneuron.frontends.torch.training.recomputation import recompute
from localneuron.libraries.nxd import grid, mappings, parallel_state

_BLOCK = 2048  # Of queries, whose scores are held at once.


def whole_context(x: Tensor, dim: int) -> Tensor:
    """All the ranks' keys or values. Every rank adds a term to their gradient."""
    return mappings.gather_from_sequence_parallel_region(x, dim, True, grid.current().context)


@mappings.untraced
def nki_ring_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rank_id: int,
    src_tgt_pairs: Sequence[Sequence[int]],
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = True,
    mixed_precision: bool = True,
    seed: Tensor | int | None = None,
    transpose_nki_inputs: bool | None = None,
    hardware_type: Any = None,
    lnc: int = 1,
) -> Tensor:
    """With the layouts of `nki_flash_attn_func`. The keys and values are gathered, not passed round."""
    if q.dim() != 4 or not q.shape == k.shape == v.shape:
        raise DeviceValueError(
            "Invalid inputs for ring attention",
            cause=f"q, k and v are {[list(x.shape) for x in (q, k, v)]}, and need one shape of 4 dimensions",
            fix="Repeat the key-value heads to match the queries'.",
        )
    ring = parallel_state.get_context_model_parallel_src_tgt_pairs()
    if not {tuple(pair) for pair in src_tgt_pairs} <= set(ring):
        raise DeviceValueError(
            "Invalid src_tgt_pairs for ring attention", cause=f"the context-parallel ranks form {ring}"
        )
    if q.shape[2] < q.shape[3] if transpose_nki_inputs is None else transpose_nki_inputs:
        q, k, v = q.mT, k.mT, v.mT
    first = grid.current().context.rank() * q.shape[2]
    k, v = whole_context(k, 2), whole_context(v, 2)

    def attend(q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
        keys = torch.arange(k.shape[2], dtype=torch.int32, device=q.device)
        mask = keys <= keys[start : start + q.shape[2], None] if causal else None
        return functional.scaled_dot_product_attention(q, k, v, mask, dropout_p, scale=softmax_scale)

    blocks = enumerate(q.split(_BLOCK, 2))
    return torch.cat(
        [recompute(attend, x, k, v, first + i * _BLOCK, use_reentrant=False) for i, x in blocks], 2
    )
