"""The error function's relatives, and the normal distribution."""

import math
from statistics import NormalDist

from localneuron.frontends.torch.lowerings.approximation import fitted, piecewise
from localneuron.frontends.torch.lowerings.elementary import expm1, log1p
from localneuron.frontends.torch.lowerings.pointwise import pointwise
from localneuron.frontends.torch.lowerings.registry import aten
from localneuron.graph import ops
from localneuron.graph.ir import Node


def _exp_of_square(x: Node, factor: float) -> Node:
    """`exp(factor * x * x)` for a power of two. Rounding the square would cost up to six bits."""
    x = ops.minimum(ops.absolute(x), 20)
    head = ops.floor(x * 128) * (1 / 128)
    return ops.exp(head * head * factor) * (expm1((x - head) * (x + head) * factor) + 1)


def _erfcx_over_t(t: float) -> float:
    """With t = 2 / (2 + x), this is smooth all the way to an infinite x."""
    x = 2 / t - 2
    if x < 25:
        return math.erfc(x) * math.exp(x * x) / t
    return (1 - 0.5 / x**2 + 0.75 / x**4) / (x * math.sqrt(math.pi) * t)


def _erfcx_of_size(x: Node) -> Node:
    t = 2 / (2 + ops.absolute(x))
    return ops.select(ops.eq(t, 1), 1, t * fitted(_erfcx_over_t, t, 0, 1, 11))


@pointwise(aten.special_erfcx)
def erfcx(x: Node) -> Node:
    return ops.select(x < 0, 2 * _exp_of_square(x, 1) - _erfcx_of_size(x), _erfcx_of_size(x))


@pointwise(aten.erfc)
def erfc(x: Node) -> Node:
    tail = _erfcx_of_size(x) * _exp_of_square(x, -1)
    return ops.select(x < 0, 2 - tail, tail)


@pointwise(aten.special_log_ndtr)
def log_ndtr(x: Node) -> Node:
    scaled_tail = _erfcx_of_size(x * math.sqrt(0.5)) * 0.5
    return ops.select(
        x < 0, ops.log(scaled_tail) - x * 0.5 * x, log1p(-scaled_tail * _exp_of_square(x, -0.5))
    )


def _erfinv_over_x(depth: float) -> float:
    x = math.sqrt(-math.expm1(-depth))
    return -NormalDist().inv_cdf(math.exp(-depth) / (1 + x) / 2) / (x * math.sqrt(2))


def _erfinv_over_x_by_root(root: float) -> float:
    return _erfinv_over_x(root * root)


def _erfinv(x: Node, depth: Node) -> Node:
    """`depth` is -log(1 - x * x), which still tells the tail's values apart where `x` has rounded to 1."""
    root = ops.sqrt(depth)
    return x * piecewise(
        (depth < 4, fitted(_erfinv_over_x, depth, 0, 4, 8)),
        (root < 4, fitted(_erfinv_over_x_by_root, root, 2, 4, 10)),
        (root < math.inf, fitted(_erfinv_over_x_by_root, root, 4, 10, 8)),
        otherwise=depth,
    )


@pointwise(aten.erfinv)
def erfinv(x: Node) -> Node:
    return _erfinv(x, -ops.log((1 - x) * (1 + x)))


@pointwise(aten.special_ndtri)
def ndtri(p: Node) -> Node:
    return _erfinv(2 * p - 1, -ops.log(4 * p * (1 - p))) * math.sqrt(2)
