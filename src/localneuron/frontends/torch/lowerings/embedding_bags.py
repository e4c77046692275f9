"""`embedding_bag`, and the rescaling of embeddings that `max_norm` asks for."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from localneuron.frontends.torch.lowerings.reductions import scan
from localneuron.frontends.torch.lowerings.registry import aten, decomposes, lowers, upcast
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType

_SUM, _MEAN, _MAX = range(3)


def _bag_of_each(offsets: Node, count: int) -> Node:
    """For each of `count` indices, the last bag that starts at it or before it."""
    starts = ops.scatter(ops.full((count + 1,), 0, "i32"), [0], [offsets], ops.full((), 1, "i32"), "add")
    return scan("add", ops.slice_dim(starts, 0, 0, count), 0) - 1


def _or_zeros(x: Node, type: TensorType) -> Node:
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
    rows = upcast(ops.take(weight, 0, indices))
    if per_sample_weights is not None:
        rows = rows * ops.reshape(upcast(per_sample_weights), (indices.size, 1))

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
    return result, _or_zeros(owners, out[1]), _or_zeros(sizes, out[2]), _or_zeros(chosen, out[3])


def _of_own_bag(rows: Node, indices: Node, offsets: Node, padding_idx: int) -> Node:
    """For each index, its bag's row. Padding, and whatever follows the last offset, gets zeros."""
    slots = ops.select(ops.eq(indices, padding_idx), rows.shape[0], _bag_of_each(offsets, indices.size))
    return ops.take(ops.pad(upcast(rows), 0, [0, 0], [1, 0]), 0, slots)


@lowers(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    out: TensorType,
    grad: Node,
    indices: Node,
    offsets: Node,
    owners: Node,
    sizes: Node,
    chosen: Node,
    count: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Node | None,
    padding_idx: int = -1,
) -> Node:
    grad, indices = upcast(grad), ops.reshape(indices, (-1,))
    zeros = ops.full(out.shape, 0, grad.dtype)
    if mode != _SUM:
        sizes = ops.unsqueeze(ops.convert(ops.slice_dim(sizes, 0, 0, grad.shape[0]), grad.dtype), 1)
    if mode == _MAX:
        where = [ops.maximum(ops.slice_dim(chosen, 0, 0, grad.shape[0]), 0), ops.iota(grad.shape, 1)]
        return ops.scatter(zeros, (0, 1), where, ops.select(sizes > 0, grad, 0), "add")
    rows = _of_own_bag(grad / ops.maximum(sizes, 1) if mode == _MEAN else grad, indices, offsets, padding_idx)
    if per_sample_weights is not None:
        rows = rows * ops.reshape(upcast(per_sample_weights), (indices.size, 1))
    total = ops.scatter(zeros, [0], [indices], rows, "add")
    if not scale_grad_by_freq:
        return total
    uses = ops.scatter(
        ops.full((count, 1), 0, total.dtype), [0], [indices], ops.full((), 1, total.dtype), "add"
    )
    return total / ops.maximum(uses, 1)


@lowers(aten._embedding_bag_per_sample_weights_backward.default)
def per_sample_weights_backward(
    out: TensorType,
    grad: Node,
    weight: Node,
    indices: Node,
    offsets: Node,
    owners: Node,
    mode: int,
    padding_idx: int = -1,
) -> Node:
    products = _of_own_bag(grad, indices, offsets, padding_idx) * upcast(ops.take(weight, 0, indices))
    return ops.reduce("add", products, [1])


@decomposes(aten.embedding_renorm.default)
def embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = weight[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, norm_type, dim=1, keepdim=True)
    return weight.index_put(
        [indices.flatten()], torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    )
