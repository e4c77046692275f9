"""Lower fused attention. Where the device has a flash kernel, it never holds the whole matrix of scores."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch.private import aten
from localneuron.settings import torch_compile

differences.Matched(
    "On the `neuron` device, attention over a multiple of 2,048 queries is lowered in up to 16 blocks of "
    "queries, which stand for AWS's flash kernel. Its predicted memory and time may be above the kernel's.",
    "manual",
)

_KERNEL_TILE = 2048
_BLOCK_BYTES, _MOST_BLOCKS = 2**28, 16
_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def _blocks(
    query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None
) -> Iterator[tuple[slice, int, Any]]:
    """Yield each block's queries, the number of keys that they see, and the options of its call."""
    length, keys, count = query.shape[2], key.shape[2], 1
    if length % _KERNEL_TILE == 0 and torch_compile.ENABLE_NKI_SDPA.get():
        while count < _MOST_BLOCKS and query.shape[:3].numel() * keys * 4 > count * _BLOCK_BYTES:
            count *= 2
    for start in range(0, length, length // count or 1):
        rows, seen, part = slice(start, start + length // count), keys, mask
        if count > 1 and is_causal:
            seen = min(rows.stop, keys)
            part = query.new_full((length // count, seen), -torch.inf).triu(start + 1)
        elif mask is not None and mask.dim() > 1 and mask.shape[-2] > 1:
            part = mask[..., rows, :]
        yield rows, seen, {"is_causal": is_causal and count == 1, "attn_mask": part}


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The second result is there for the gradient's CPU kernel. `backward` does not read it."""
    parts = [
        _FORWARD(query[:, :, rows], key[:, :, :seen], value[:, :, :seen], dropout_p, scale=scale, **options)[
            0
        ]
        for rows, seen, options in _blocks(query, key, is_causal, attn_mask)
    ]
    return torch.cat(parts, 2), query.new_zeros(query.shape[:-1], dtype=torch.float32)


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    of_queries, totals = [], list[Tensor]()
    for rows, seen, options in _blocks(query, key, is_causal, attn_mask):
        operands = grad[:, :, rows], query[:, :, rows], key[:, :, :seen], value[:, :, :seen], out[:, :, rows]
        of_query, *shares = _BACKWARD(*operands, logsumexp[:, :, rows], dropout_p, scale=scale, **options)
        of_queries.append(of_query)
        shares = [aten.constant_pad_nd(x.float(), (0, 0, 0, key.shape[2] - seen)) for x in shares]
        totals = [total + share for total, share in zip(totals, shares, strict=True)] if totals else shares
    return torch.cat(of_queries, 2), *(total.to(key.dtype) for total in totals)


LOWERINGS: dict[Any, Callable[..., Any]] = {_FORWARD: forward, _BACKWARD: backward}
