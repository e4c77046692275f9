"""Reductions over dimensions."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from localneuron.frontends.torch.lowerings.pointwise import power
from localneuron.frontends.torch.lowerings.registry import as_operand, aten, lowers, widened, wrap_dims
from localneuron.graph import ops
from localneuron.graph.ir import Node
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
    return variance_and_mean(widened(x), wrap_dims(dim, x.rank), correction, keepdim)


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
