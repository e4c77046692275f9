"""Ring attention, and the input checks that it shares with flash attention."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from localneuron import differences
from localneuron.errors import DeviceError, DeviceValueError
from localneuron.libraries.nxd import grid, mappings, parallel_state
from localneuron.libraries.nxd.recomputation import checkpoint

FLASH_TILE, RING_TILE = 2048, 1024  # In tokens.


class _SequenceError(DeviceError, NotImplementedError):
    """NxD raises `NotImplementedError` for an unsupported sequence length."""


SEQUENCE = differences.Refusal(
    "Flash attention takes sequences of whole tiles of 2,048 tokens, and ring attention of 1,024.",
    "real library",
    raises=_SequenceError,
)
_FEWER_HEADS = differences.PossibleRefusal(
    "The backward kernels of flash and ring attention may need as many key-value heads as query heads.",
    fix="Repeat the key-value heads to match the queries'.",
)


def with_all_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Check the shapes, and repeat the key-value heads to match the query heads."""
    shapes = f"q, k and v are {[list(x.shape) for x in (q, k, v)]}"
    if q.dim() != 4 or k.dim() != 4 or k.shape != v.shape or len(q) != len(k) or q.shape[1] % k.shape[1]:
        raise DeviceValueError(
            "Invalid inputs for attention",
            cause=f"{shapes}, and need 4 dimensions, one batch, and heads that divide",
        )
    if (copies := q.shape[1] // k.shape[1]) == 1:
        return k, v
    if k.requires_grad:
        _FEWER_HEADS.warn("The attention kernel may refuse grouped heads in training", cause=shapes)
    return k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)


_BLOCK = 2048  # The number of queries whose scores are in memory at once.

_UNBUILT_RING = differences.NotBuilt(
    "`nki_ring_attn_func` without `mixed_precision`, with another rank's `rank_id`, or with keys of another "
    "shape than the queries'",
    "It is self-attention, always accumulates in fp32, and takes each rank's place from the parallel state.",
)
differences.Harmless(
    "Ring attention gathers all keys and values, and predictions follow that. Its dropout draws from the "
    "device's stream, and not from `seed`."
)


def gather_context(x: Tensor, dim: int) -> Tensor:
    """All-gather keys or values over the context parallel group. Their gradients are summed."""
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
) -> Tensor:
    """Attend over the whole context, on [batch, heads, tokens, size]. Keys and values are all-gathered."""
    k, v = with_all_heads(q, k, v)
    if q.shape != k.shape:
        raise _UNBUILT_RING.error(
            "This ring attention is not built", cause="q and k differ in length or size"
        )
    if q.shape[2] % RING_TILE:
        SEQUENCE.refuse(
            f"Only support sequence as multiples of 1K, got {q.shape[2]}",
            cause=f"the kernel takes each rank's tokens in tiles of {RING_TILE}",
            fix="Pad the sequence, and give the inputs as [batch, heads, tokens, size].",
        )
    if not mixed_precision or rank_id not in (grid.current().rank, grid.current().context.rank()):
        cause = f"mixed_precision is {mixed_precision}, and rank {grid.current().rank} has rank_id={rank_id}"
        raise _UNBUILT_RING.error("This ring attention is not built", cause=cause)
    ring = parallel_state.get_context_model_parallel_src_tgt_pairs()
    if not {tuple(pair) for pair in src_tgt_pairs} <= set(ring):
        raise DeviceValueError(
            "Invalid src_tgt_pairs for ring attention", cause=f"the context-parallel ranks form {ring}"
        )
    first = grid.current().context.rank() * q.shape[2]
    k, v = gather_context(k, 2), gather_context(v, 2)

    def attend(q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
        keys = torch.arange(k.shape[2], dtype=torch.int32, device=q.device)
        mask = keys <= keys[start : start + q.shape[2], None] if causal else None
        return functional.scaled_dot_product_attention(q, k, v, mask, dropout_p, scale=softmax_scale)

    blocks = enumerate(q.split(_BLOCK, 2))
    return torch.cat([checkpoint(attend, x, k, v, first + i * _BLOCK) for i, x in blocks], 2)
