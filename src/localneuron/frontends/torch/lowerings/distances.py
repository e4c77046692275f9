"""Pairwise distances: `cdist` and `pdist`."""

import math

import numpy as np

from localneuron.frontends.torch.lowerings.autodiff import pullback
from localneuron.frontends.torch.lowerings.pointwise import power, sign
from localneuron.frontends.torch.lowerings.reductions import vector_norm
from localneuron.frontends.torch.lowerings.registry import aten, lowers, upcast
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType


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
