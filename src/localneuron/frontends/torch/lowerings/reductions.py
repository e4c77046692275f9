"""Reductions over dimensions."""

import functools
import math
from collections.abc import Sequence

from localneuron.frontends.torch.lowerings.registry import as_operand, aten, lowers, wrap_dims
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
