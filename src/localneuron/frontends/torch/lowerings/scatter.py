"""Scatters: `scatter`, `index_put`, `masked_scatter` and others. An index out of range fails the run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from localneuron.frontends.torch.lazy.recording import NeedsValuesError
from localneuron.frontends.torch.lowerings.indexing import (
    AdvancedIndex,
    at_least_1d,
    element_indices,
    from_end,
)
from localneuron.frontends.torch.lowerings.pointwise import as_exact_operand, floor_divide
from localneuron.frontends.torch.lowerings.reductions import scan
from localneuron.frontends.torch.lowerings.registry import aten, decomposes, lowers, upcast, wrap_dim
from localneuron.graph import ops
from localneuron.graph.ir import Node, Operand
from localneuron.graph.types import Shape, TensorType, is_float

_COMBINERS = {
    "sum": "add",
    "add": "add",
    "mean": "add",
    "prod": "multiply",
    "multiply": "multiply",
    "amax": "maximum",
    "amin": "minimum",
}

# Takes the tensor to write to, the updates and the combiner.
Scatter = Callable[[Node, Node, str], Node]


def _reduced(write: Scatter, x: Node, updates: Node, reduction: str | None, include_self: bool) -> Node:
    if reduction is None:
        return write(x, updates, "replace")
    x, updates, combiner = upcast(x), upcast(updates), _COMBINERS[reduction]
    if not include_self:
        x = write(x, ops.full_like(updates, ops.identity_of(combiner, x.dtype)), "replace")
    result = write(x, updates, combiner)
    if reduction != "mean":
        return result
    counts = write(ops.full(x.shape, include_self, "f32"), ops.full(updates.shape, 1, "f32"), "add")
    divisor = ops.convert(ops.maximum(counts, 1), x.dtype)
    return result / divisor if is_float(x.dtype) else floor_divide(result, divisor)


@lowers(aten.scatter, aten.scatter_reduce)
def scatter(
    out: TensorType,
    x: Node,
    dim: int,
    index: Node,
    source: Operand,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Node:
    if not index.size:
        return x
    index = at_least_1d(index)
    if isinstance(source, Node):
        updates = ops.slice_(at_least_1d(source), [0] * index.rank, index.shape)
    else:
        updates = ops.full(index.shape, source, x.dtype)
    indices = element_indices(index, wrap_dim(dim, x.rank))

    def write(target: Node, values: Node, combiner: str) -> Node:
        return ops.scatter(target, range(target.rank), indices, values, combiner)

    return ops.reshape(_reduced(write, at_least_1d(x), updates, reduce, include_self), out.shape)


lowers(aten.scatter_add.default)(functools.partial(scatter, reduce="sum"))


@lowers(aten.index_reduce.default, aten.index_copy.default)
def index_reduce(
    out: TensorType,
    x: Node,
    dim: int,
    index: Node,
    source: Node,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Node:
    x, dim, index = at_least_1d(x), wrap_dim(dim, x.rank), at_least_1d(index)
    shape = (*x.shape[:dim], index.size, *x.shape[dim + 1 :])
    if at_least_1d(source).shape != shape:
        raise RuntimeError(f"source must have the shape {list(shape)}, but has {list(source.shape)}")

    def write(target: Node, values: Node, combiner: str) -> Node:
        return ops.scatter(target, (dim,), (index,), values, combiner, at=dim)

    return ops.reshape(_reduced(write, x, at_least_1d(source), reduce, include_self), out.shape)


@lowers(aten.index_add.default)
def index_add(out: TensorType, x: Node, dim: int, index: Node, source: Node, *, alpha: float = 1) -> Node:
    return index_reduce(out, x, dim, index, source if alpha == 1 else upcast(source) * alpha, "sum")


@lowers(aten.index_fill)
def index_fill(out: TensorType, x: Node, dim: int, index: Node, value: Operand) -> Node:
    rows, dim = at_least_1d(x), wrap_dim(dim, x.rank)
    positions = from_end(at_least_1d(index), rows.shape[dim])
    return ops.reshape(
        ops.scatter(rows, (dim,), (positions,), as_exact_operand(value, x.dtype), at=dim), out.shape
    )


def _check_broadcasts(values: Node, shape: Shape) -> None:
    pairs = zip(values.shape[::-1], shape[::-1], strict=False)
    if values.rank > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to "
            f"indexing result of shape {list(shape)}"
        )


def _put_by_mask(x: Node, dim: int, mask: Node, values: Node, accumulate: bool) -> Node:
    """`mask` covers the dimensions from `dim` on."""
    before, after = x.shape[:dim], x.shape[dim + mask.rank :]
    if mask.shape != x.shape[dim : dim + mask.rank]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed tensor "
            f"{list(x.shape)} at index {dim}"
        )
    if values.rank > len(after) and values.shape[-len(after) - 1] != 1:
        raise NeedsValuesError
    _check_broadcasts(values, (*before, 1, *after))
    values = ops.reshape(ops.broadcast_to(values, (*before, 1, *after)), (*before, *[1] * mask.rank, *after))
    chosen = ops.broadcast_in_dim(ops.convert(mask, "i1"), x.shape, range(dim, dim + mask.rank))
    return ops.select(chosen, x + values if accumulate else values, x)


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    out: TensorType, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False
) -> Node:
    if values.dtype != x.dtype and values.rank:
        raise RuntimeError(
            f"Index put requires the source and destination dtypes match, got {x.dtype} for the "
            f"destination and {values.dtype} for the source."
        )
    values = ops.convert(values, x.dtype)
    given = [(d, index) for d, index in enumerate(indices) if index is not None]
    if any(is_float(index.dtype) for _, index in given):
        raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
    if any(index.dtype in ("i1", "ui8") for _, index in given):
        if len(given) > 1:
            raise NeedsValuesError
        return _put_by_mask(x, *given[0], values, accumulate)
    if len(indices) > x.rank:
        raise IndexError(f"too many indices for tensor of dimension {x.rank} (got {len(indices)})")
    where = AdvancedIndex.of(x, indices)
    _check_broadcasts(values, where.selected_shape(x))

    def write(target: Node, updates: Node, combiner: str) -> Node:
        return ops.scatter(target, where.dims, where.indices, updates, combiner, where.at)

    return _reduced(write, x, values, "sum" if accumulate else None, include_self=True)


@decomposes(aten._index_put_impl_.default)
def index_put_in_place(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *_: Any
) -> Tensor:
    return x.copy_(aten.index_put(x, indices, values, accumulate))


@decomposes(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    if index.numel() != source.numel():
        raise IndexError("put_(): Expected source and index to have the same number of elements")
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)


@lowers(aten.masked_scatter.default)
def masked_scatter(out: TensorType, x: Node, mask: Node, source: Node) -> Node:
    if not source.size:
        return x
    chosen = ops.reshape(ops.broadcast_to(mask, np.broadcast_shapes(x.shape, mask.shape)), (-1,))
    # A source with too few elements is read out of range.
    positions = ops.maximum(scan("add", ops.convert(chosen, "i32"), 0) - 1, 0)
    values = ops.take(ops.reshape(source, (-1,)), 0, positions)
    return ops.select(mask, ops.reshape(values, out.shape), x)


@lowers(aten.masked_scatter_backward.default)
def masked_scatter_backward(out: TensorType, grad: Node, mask: Node, sizes: Sequence[int]) -> Node:
    """The source's gradient: the chosen elements in order, and then zeros."""
    chosen = ops.reshape(ops.broadcast_to(mask, grad.shape), (-1,))
    # What is not chosen lands in a spare last place.
    positions = ops.select(chosen, scan("add", ops.convert(chosen, "i32"), 0) - 1, out.size)
    zeros = ops.full((out.size + 1,), 0, grad.dtype)
    placed = ops.scatter(zeros, (0,), [positions], ops.reshape(grad, (-1,)))
    return ops.reshape(ops.slice_dim(placed, 0, 0, out.size), out.shape)


def _through_view(view: Any, x: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = x.clone()
    target = view(result, *args, **kwargs)
    if target.shape != source.shape:
        raise RuntimeError(
            f"expected src to have a size equal to the slice of self. src size = {list(source.shape)}, "
            f"slice size = {list(target.shape)}"
        )
    target.copy_(source)
    return result


for _op, _view in {
    aten.slice_scatter: aten.slice.Tensor,
    aten.select_scatter: aten.select.int,
    aten.diagonal_scatter: aten.diagonal.default,
    aten.as_strided_scatter: aten.as_strided.default,
}.items():
    decomposes(_op)(functools.partial(_through_view, _view))
