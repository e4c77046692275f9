"""Gathers: `embedding`, `embedding_bag`, `index`, `index_select`, `gather` and `take`.

An index that is out of range must reach the graph unchanged, so that the execution fails.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from localneuron.frontends.torch.lazy.recording import NeedsValuesError
from localneuron.frontends.torch.lowerings.reductions import scan
from localneuron.frontends.torch.lowerings.registry import aten, decomposes, lowers, upcast, wrap_dim
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import Shape, TensorType


def at_least_1d(x: Node) -> Node:
    return x if x.rank else ops.unsqueeze(x, 0)


def from_end(index: Node, size: int) -> Node:
    """Wrap negative indices. One that is out of range stays out of range."""
    return ops.select(index < 0, index + size, index)


def element_indices(index: Node, dim: int) -> list[Node]:
    """An index for every dimension: `index` for `dim`, and each element's own position for the others."""
    return [index if d == dim else ops.iota(index.shape, d, index.dtype) for d in range(index.rank)]


def take_along(x: Node, dim: int, index: Node) -> Node:
    return ops.gather(x, range(x.rank), element_indices(index, dim))


class AdvancedIndex(NamedTuple):
    """The tensors of `x[i, :, j]`, as `ops.gather` and `ops.scatter` take them."""

    dims: list[int]
    indices: list[Node]
    at: int

    @classmethod
    def of(cls, x: Node, indices: Sequence[Node | None]) -> "AdvancedIndex":
        given = {d: index for d, index in enumerate(indices) if index is not None}
        dims = list(given)
        are_adjacent = dims[-1] - dims[0] == len(dims) - 1
        wrapped = [from_end(index, x.shape[d]) for d, index in given.items()]
        return cls(dims, wrapped, dims[0] if are_adjacent else 0)

    def selected_shape(self, x: Node) -> Shape:
        kept = [size for d, size in enumerate(x.shape) if d not in self.dims]
        batch = np.broadcast_shapes(*(index.shape for index in self.indices))
        return (*kept[: self.at], *batch, *kept[self.at :])


@lowers(aten.embedding)
def embedding(out: TensorType, weight: Node, indices: Node, *_: object) -> Node:
    return ops.take(weight, 0, indices)


@lowers(aten.index_select.default)
def index_select(out: TensorType, x: Node, dim: int, index: Node) -> Node:
    return ops.reshape(ops.take(at_least_1d(x), wrap_dim(dim, x.rank), index), out.shape)


@decomposes(aten.index.Tensor)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    # Masks are turned away here, because the meta kernel cannot size their result either.
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        raise NeedsValuesError
    return aten._unsafe_index(x, indices)


@lowers(aten._unsafe_index.Tensor)
def index_by_position(out: TensorType, x: Node, indices: Sequence[Node | None]) -> Node:
    return ops.gather(x, *AdvancedIndex.of(x, indices))


@lowers(aten.gather.default)
def gather(out: TensorType, x: Node, dim: int, index: Node, **_: Any) -> Node:
    return ops.reshape(take_along(at_least_1d(x), wrap_dim(dim, x.rank), at_least_1d(index)), out.shape)


@lowers(aten.take.default)
def take(out: TensorType, x: Node, index: Node) -> Node:
    return ops.take(ops.reshape(x, (-1,)), 0, from_end(index, x.size))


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
