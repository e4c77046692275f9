"""`embedding_bag`, and the rescaling of embeddings that `max_norm` asks for."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from localneuron.frontends.torch.lowerings.registry import aten, decomposes, lowers, widened
from localneuron.frontends.torch.lowerings.scans import scan
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType

_SUM, _MEAN, _MAX = range(3)


def _bag_of_each(offsets: Node, count: int) -> Node:
    """For each of `count` indices, the last bag that starts at it or before it."""
    starts = ops.scatter(ops.full((count + 1,), 0, "i32"), [0], [offsets], ops.full((), 1, "i32"), "add")
    return scan("add", ops.slice_dim(starts, 0, 0, count), 0) - 1


def _fitted(x: Node, type: TensorType) -> Node:
    """For a result that only the backward pass reads, and that is left empty in some modes."""
    return x if x.shape == type.shape else ops.full(type.shape, 0, type.dtype)


@lowers(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    out: Sequence[TensorType],
    weight: Node,
    indices: Node,
    offsets: Node,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Node | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Node, ...]:
    bags, width = out[0].shape
    indices = ops.reshape(indices, (-1,))
    owners = _bag_of_each(offsets, indices.size)
    # Padding, and whatever follows the last offset, goes to one more bag, which is then dropped.
    slots = ops.select(ops.eq(indices, padding_idx), bags, owners)
    rows = widened(ops.take(weight, 0, indices))
    if per_sample_weights is not None:
        rows = rows * ops.reshape(widened(per_sample_weights), (indices.size, 1))

    def combined(combiner: str, values: Node) -> Node:
        start = ops.full((bags + 1, *values.shape[1:]), ops.identity_of(combiner, values.dtype), values.dtype)
        return ops.scatter(start, [0], [slots], values, combiner)

    sizes = combined("add", ops.full_like(slots, 1))
    is_filled, chosen = ops.unsqueeze(sizes > 0, 1), ops.full((bags + 1, width), 0, indices.dtype)
    if mode == _MAX:
        largest = combined("maximum", rows)
        is_largest = ops.eq(rows, ops.take(largest, 0, slots))
        first = combined("minimum", ops.select(is_largest, ops.iota(rows.shape, 0), indices.size - 1))
        chosen = ops.select(is_filled, ops.take(indices, 0, ops.select(is_filled, first, 0)), 0)
        result = ops.select(is_filled, largest, 0)
    else:
        result = combined("add", rows)
    if mode == _MEAN:
        result = result / ops.unsqueeze(ops.convert(ops.maximum(sizes, 1), result.dtype), 1)
    result, sizes, chosen = (ops.slice_dim(x, 0, 0, bags) for x in (result, sizes, chosen))
    sizes = ops.pad(sizes, 0, [0], [math.prod(out[2].shape) - bags])
    return result, _fitted(owners, out[1]), _fitted(sizes, out[2]), _fitted(chosen, out[3])


@decomposes(aten.embedding_renorm.default)
def embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = weight[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, norm_type, dim=1, keepdim=True)
    return weight.index_put(
        [indices.flatten()], torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    )
