"""Reductions such as `sum` and `var`, scans such as `cumsum`, and the distances `cdist` and `pdist`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from localneuron.frontends.torch.lowerings.autodiff import pullback
from localneuron.frontends.torch.lowerings.pointwise import power, sign
from localneuron.frontends.torch.lowerings.registry import (
    as_operand,
    aten,
    lowers,
    upcast,
    wrap_dim,
    wrap_dims,
)
from localneuron.graph import ops
from localneuron.graph.ir import Node, Scalar
from localneuron.graph.types import TensorType

Dims = int | Sequence[int] | None


def _reduce(
    combiner: str, out: TensorType, x: Node, dim: Dims = None, keepdim: bool = False, **_: object
) -> Node:
    return ops.reduce(combiner, as_operand(x, out.dtype), wrap_dims(dim, x.rank), keepdim)


lowers(aten.sum)(functools.partial(_reduce, "add"))
lowers(aten.prod)(functools.partial(_reduce, "multiply"))
lowers(aten.amax, aten.max.default)(functools.partial(_reduce, "maximum"))
lowers(aten.amin, aten.min.default)(functools.partial(_reduce, "minimum"))


def _reduce_truth(combiner: str, out: TensorType, x: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    return ops.reduce(combiner, ops.convert(x, "i1"), () if dim == [] else wrap_dims(dim, x.rank), keepdim)


lowers(aten.all)(functools.partial(_reduce_truth, "and"))
lowers(aten.any)(functools.partial(_reduce_truth, "or"))


def average(x: Node, dims: Sequence[int], keepdim: bool = True) -> Node:
    return ops.reduce("add", x, dims, keepdim) / math.prod(x.shape[d] for d in dims)


@lowers(aten.mean)
def mean(out: TensorType, x: Node, dim: Dims = None, keepdim: bool = False, **_: object) -> Node:
    return average(as_operand(x, out.dtype), wrap_dims(dim, x.rank), keepdim)


def variance_and_mean(
    x: Node, dims: Sequence[int], correction: float = 0, keepdim: bool = True
) -> tuple[Node, Node]:
    """In two passes, so that a large mean costs no accuracy."""
    centre = average(x, dims)
    deviations = x - centre
    freedom = max(math.prod(x.shape[d] for d in dims) - correction, 0)
    variance = ops.reduce("add", deviations * deviations, dims, keepdim) / freedom
    return variance, ops.reshape(centre, variance.shape)


@lowers(aten.var_mean.correction)
def var_mean(
    out: object, x: Node, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Node, Node]:
    correction = 1 if correction is None else correction
    return variance_and_mean(upcast(x), wrap_dims(dim, x.rank), correction, keepdim)


@lowers(aten.std_mean.correction)
def std_mean(*args: Any, **kwargs: Any) -> tuple[Node, Node]:
    variance, centre = var_mean(*args, **kwargs)
    return ops.sqrt(variance), centre


lowers(aten.var.correction)(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
lowers(aten.std.correction)(lambda *args, **kwargs: std_mean(*args, **kwargs)[0])


@lowers(aten.linalg_vector_norm.default)
def vector_norm(
    out: TensorType, x: Node, ord: float = 2, dim: Dims = None, keepdim: bool = False, **_: object
) -> Node:
    sizes, dims = ops.absolute(as_operand(x, out.dtype)), wrap_dims(dim, x.rank)
    if math.isinf(ord):
        return ops.reduce("maximum" if ord > 0 else "minimum", sizes, dims, keepdim)
    if ord == 0:
        return ops.reduce("add", ops.convert(ops.ne(sizes, 0), sizes.dtype), dims, keepdim)
    total = ops.reduce("add", power(sizes, ops.full((), ord, sizes.dtype)), dims, keepdim)
    return power(total, ops.full((), 1 / ord, sizes.dtype))


_BLOCK = 16


def _padded(x: Node, dim: int, value: Scalar, low: int, high: int) -> Node:
    return ops.pad(x, value, *([width * (d == dim) for d in range(x.rank)] for width in (low, high)))


def scan(combiner: str, x: Node, dim: int) -> Node:
    """Each element combined with all before it. Rows are scanned in blocks, which keeps the work linear."""
    length = x.shape[dim] if x.rank else 1
    if length <= 1:
        return x
    if length <= _BLOCK:
        window = [length if d == dim else 1 for d in range(x.rank)]
        return ops.reduce_window(combiner, x, window, [1] * x.rank, [(size - 1, 0) for size in window])
    identity = ops.identity_of(combiner, x.dtype)
    whole = _padded(x, dim, identity, 0, -length % _BLOCK)
    blocks = ops.reshape(whole, (*x.shape[:dim], whole.shape[dim] // _BLOCK, _BLOCK, *x.shape[dim + 1 :]))
    within = scan(combiner, blocks, dim + 1)
    totals = scan(combiner, ops.slice_dim(within, dim + 1, _BLOCK - 1, _BLOCK), dim)
    combined = ops.binary(combiner, _padded(totals, dim, identity, 1, -1), within)
    return ops.slice_dim(ops.reshape(combined, whole.shape), dim, 0, length)


def _accumulate(combiner: str, out: TensorType, x: Node, dim: int, **_: Any) -> Node:
    return scan(combiner, as_operand(x, out.dtype), wrap_dim(dim, x.rank))


lowers(aten.cumsum)(functools.partial(_accumulate, "add"))
lowers(aten.cumprod)(functools.partial(_accumulate, "multiply"))


def _running_extreme(combiner: str, out: Any, x: Node, dim: int) -> tuple[Node, Node]:
    if not x.rank:
        return x, ops.full((), 0, "i32")
    x, dim = upcast(x), wrap_dim(dim, x.rank)
    values = scan(combiner, x, dim)
    # The last of several equal extremes counts, and a NaN beats every number.
    is_record = ops.eq(x, values) | ops.ne(x, x)
    return values, scan("maximum", ops.select(is_record, ops.iota(x.shape, dim), 0), dim)


lowers(aten.cummax)(functools.partial(_running_extreme, "maximum"))
lowers(aten.cummin)(functools.partial(_running_extreme, "minimum"))


@lowers(aten.logcumsumexp, aten._logcumsumexp)
def logcumsumexp(out: TensorType, x: Node, dim: int) -> Node:
    """By doubling: no one shift keeps the exponentials of a whole row in range."""
    x, dim, reach = upcast(x), wrap_dim(dim, x.rank), 1
    while x.rank and reach < x.shape[dim]:
        earlier = _padded(x, dim, ops.identity_of("maximum", x.dtype), reach, -reach)
        # Equal infinities have no difference.
        gap = ops.select(ops.eq(x, earlier), 0, ops.absolute(x - earlier))
        x = ops.maximum(x, earlier) + ops.unary("log_plus_one", ops.exp(-gap))
        reach *= 2
    return x


def _between(x: Node, y: Node) -> Node:
    return ops.unsqueeze(upcast(x), x.rank - 1) - ops.unsqueeze(upcast(y), y.rank - 2)


def _within(x: Node) -> Node:
    rows = (ops.literal(index.astype(np.int32)) for index in np.triu_indices(x.shape[0], 1))
    first, second = (ops.take(upcast(x), 0, index) for index in rows)
    return first - second


def _lengths(out: TensorType, differences: Node, p: float) -> Node:
    wide = out._replace(dtype=differences.dtype)
    return vector_norm(wide, differences, p, -1) if differences.size else ops.full(out.shape, 0, out.dtype)


def _lengths_backward(grad: Node, differences: Node, p: float, lengths: Node) -> Node:
    """The gradient of the differences."""
    sizes, lengths = ops.absolute(differences), ops.unsqueeze(upcast(lengths), lengths.rank)
    if p == 0:
        slopes = ops.full_like(sizes, 0)
    elif math.isinf(p):
        largest = ops.reduce("maximum", sizes, [sizes.rank - 1], keepdim=True)
        slopes = ops.convert(ops.eq(sizes, largest), sizes.dtype)
    else:
        slopes = ops.select(ops.eq(sizes, 0), 0, power(sizes / lengths, ops.full((), p - 1, sizes.dtype)))
    return sign(differences) * slopes * ops.unsqueeze(upcast(grad), grad.rank)


@lowers(aten._cdist_forward.default)
def cdist(out: TensorType, x: Node, y: Node, p: float, compute_mode: int | None = None) -> Node:
    return _lengths(out, _between(x, y), p)


@lowers(aten._cdist_backward.default)
def cdist_backward(out: TensorType, grad: Node, x: Node, y: Node, p: float, lengths: Node) -> Node:
    """The result has the batch of both operands, and autograd sums it down to that of `x`."""
    if not grad.size:
        return ops.full(out.shape, 0, out.dtype)
    shares = _lengths_backward(grad, _between(x, y), p, lengths)
    return ops.reduce("add", shares, [shares.rank - 2])


@lowers(aten._pdist_forward.default)
def pdist(out: TensorType, x: Node, p: float = 2) -> Node:
    return _lengths(out, _within(x), p)


@lowers(aten._pdist_backward.default)
def pdist_backward(out: TensorType, grad: Node, x: Node, p: float, lengths: Node) -> Node:
    differences = _within(x)
    return pullback(differences, _lengths_backward(grad, differences, p, lengths), [x])[0]
