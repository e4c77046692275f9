"""Running sums, products and extremes."""

import functools
from typing import Any

from localneuron.frontends.torch.lowerings.registry import as_operand, aten, lowers, widened, wrap_dim
from localneuron.graph import ops
from localneuron.graph.ir import Node, Scalar
from localneuron.graph.types import TensorType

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
    x, dim = widened(x), wrap_dim(dim, x.rank)
    values = scan(combiner, x, dim)
    # The last of several equal extremes counts, and a NaN beats every number.
    is_record = ops.eq(x, values) | ops.ne(x, x)
    return values, scan("maximum", ops.select(is_record, ops.iota(x.shape, dim), 0), dim)


lowers(aten.cummax)(functools.partial(_running_extreme, "maximum"))
lowers(aten.cummin)(functools.partial(_running_extreme, "minimum"))


@lowers(aten.logcumsumexp, aten._logcumsumexp)
def logcumsumexp(out: TensorType, x: Node, dim: int) -> Node:
    """By doubling: no one shift keeps the exponentials of a whole row in range."""
    x, dim, reach = widened(x), wrap_dim(dim, x.rank), 1
    while x.rank and reach < x.shape[dim]:
        earlier = _padded(x, dim, ops.identity_of("maximum", x.dtype), reach, -reach)
        # Equal infinities have no difference.
        gap = ops.select(ops.eq(x, earlier), 0, ops.absolute(x - earlier))
        x = ops.maximum(x, earlier) + ops.unary("log_plus_one", ops.exp(-gap))
        reach *= 2
    return x
