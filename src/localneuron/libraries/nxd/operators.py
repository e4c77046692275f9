"""The largest elements of a tensor that is split along a dimension, without gathering the whole of it."""

from typing import Any

from torch import Tensor

from localneuron import differences
from localneuron.libraries import options
from localneuron.libraries.nxd.grid import tensor_group

_STAGES = differences.IgnoredOption(
    "`stages` of NxD's `topk`", "It takes one stage, and so needs no `rank_id`."
)


def topk(
    tensor: Tensor,
    k: int,
    dim: int,
    gather_dim: int,
    process_group: Any = None,
    stages: int = 1,
    rank_id: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The values and their indices in the whole. No rank is asked for, so all can share one graph."""
    options.note_set(_STAGES, stages=stages != 1)
    group, share = tensor_group(process_group), tensor.shape[dim]
    if (dim - gather_dim) % tensor.dim():
        values, indices = tensor.topk(k, dim)
        return group.all_gather(values, gather_dim), group.all_gather(indices, gather_dim)
    offered = min(k, share)
    values, indices = (group.all_gather(x, dim) for x in tensor.topk(offered, dim))
    values, places = values.topk(k, dim)
    return values, indices.gather(dim, places) + places // offered * share


def argmax(
    tensor: Tensor, dim: int, gather_dim: int, keepdim: bool = False, process_group: Any = None
) -> Tensor:
    """The first of equal values, as in PyTorch."""
    group = tensor_group(process_group)
    values, indices = (group.all_gather(x, gather_dim) for x in tensor.max(dim, True))
    if (dim - gather_dim) % tensor.dim() == 0:
        ranks = values.argmax(dim, True)
        indices = indices.gather(dim, ranks) + ranks * tensor.shape[dim]
    return indices if keepdim else indices.squeeze(dim)
