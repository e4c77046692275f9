"""Attention on DTensors. The device has sharding rules for its fused operator. Ours has none in PyTorch."""

import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from localneuron.frontends.torch.private import aten

_BATCH, _HEADS, _SEQUENCE = 0, 1, 2


def _context_parallel() -> Any:
    return import_module("torch.distributed.tensor.experimental._context_parallel._attention")


class _Ring(torch.autograd.Function):
    """PyTorch's ring attention around the fused operator."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, group: Any, options: dict[str, Any]
    ) -> Tensor:
        fused, ring = (
            aten._scaled_dot_product_flash_attention_for_cpu,
            _context_parallel()._templated_ring_attention,
        )
        out, logsumexp = ring(group, _SEQUENCE, fused, query, key, value, **options)
        ctx.save_for_backward(query, key, value, out, logsumexp)
        ctx.ring = partial(
            _context_parallel()._templated_ring_attention_backward, group, _SEQUENCE, **options
        )
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        fused = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return *ctx.ring(fused, gradient, "grad_out", *ctx.saved_tensors), None, None


def _is_context_parallel(query: DTensor) -> bool:
    handlers = DTensor._op_dispatcher._custom_op_handlers
    return aten._scaled_dot_product_flash_attention.default in handlers and query.placements == (
        Shard(_SEQUENCE),
    )


def _placements(query: DTensor, key: DTensor) -> list[Placement]:
    """Keep the query's even splits by batch and by head, over which attention is independent."""

    def is_kept(placement: Placement) -> bool:
        if type(placement) is not Shard or placement.dim not in (_BATCH, _HEADS):
            return False
        sizes = zip(query.device_mesh.shape, query.placements, strict=True)
        parts = math.prod(size for size, each in sizes if each == placement)
        return not (query.shape[placement.dim] % parts or key.shape[placement.dim] % parts)

    return [placement if is_kept(placement) else Replicate() for placement in query.placements]


def _local_mask(mask: DTensor, placements: list[Placement]) -> Tensor:
    whole = mask.view(*[1] * (4 - mask.dim()), *mask.shape)
    own = [Replicate() if isinstance(x, Shard) and whole.shape[x.dim] == 1 else x for x in placements]
    return whole.redistribute(placements=own).to_local()  # type: ignore[attr-defined]


def applies(query: Any, key: Any, value: Any, mask: Any) -> bool:
    has_usual_mask = mask is None or (isinstance(mask, DTensor) and not mask.requires_grad)
    return has_usual_mask and all(isinstance(x, DTensor) and x.dim() == 4 for x in (query, key, value))


def attention(
    on_one_rank: Callable[..., Tensor],
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    dropout: float,
    is_causal: bool,
    **options: Any,
) -> Tensor:
    mesh = query.device_mesh
    if mask is None and _is_context_parallel(query):
        parts, placements = [x.to_local() for x in (query, key, value)], list(query.placements)
        ring = {"dropout_p": dropout, "is_causal": is_causal, "scale": options["scale"]}
        out = _Ring.apply(*parts, mesh.get_group(), ring)
    else:
        placements = _placements(query, key)
        parts = [x.redistribute(placements=placements).to_local() for x in (query, key, value)]
        out = on_one_rank(
            *parts, None if mask is None else _local_mask(mask, placements), dropout, is_causal, **options
        )
    return DTensor.from_local(out, mesh, placements)
