"""Orthogonal polynomials. As in PyTorch, a degree is truncated, and a negative one gives zero."""

import math
from collections.abc import Callable
from functools import partial

from localneuron.frontends.torch.lowerings.approximation import piecewise
from localneuron.frontends.torch.lowerings.pointwise import pointwise
from localneuron.frontends.torch.lowerings.registry import aten
from localneuron.graph import ops
from localneuron.graph.ir import Node

# A loop's length is fixed, so a degree that is given as a tensor needs a limit. Beyond it the result is NaN.
_HIGHEST_TENSOR_DEGREE = 1024
_HIGHEST_HERMITE_DEGREE = 128  # PyTorch's own limit in fp32.

# Gives the polynomial of degree k + 1 from k, x, and those of degrees k and k - 1.
Recurrence = Callable[[Node, Node, Node, Node], Node]


def _broadcast(x: Node, degree: Node) -> tuple[Node, Node]:
    shape = (x + degree).shape
    return ops.broadcast_to(x, shape), ops.broadcast_to(ops.convert(degree, "i32"), shape)


def _chebyshev(offset: int | None, is_shifted: bool, x: Node, degree: Node) -> Node:
    """(x + r)**n is T(n) + r * U(n - 1) where r * r = x * x - 1, so repeated squaring reaches any degree.

    The kinds other than the first are T(n) + (x + offset) * U(n - 1).
    """
    known = ops.splat_value(degree)
    bits = math.frexp(known)[1] if known is not None and known >= 1 else 31
    x, degree = _broadcast(2 * x - 1 if is_shifted else x, degree)

    def step(i: Node, t: Node, u: Node) -> list[Node]:
        r_squared = (x - 1) * (x + 1)
        t, u = t * t + r_squared * u * u, 2 * t * u
        is_set = ops.eq(ops.binary("shift_right_logical", degree, bits - 1 - i) & 1, 1)
        return [ops.select(is_set, t * x + r_squared * u, t), ops.select(is_set, t + u * x, u)]

    t, u = ops.repeat(bits, step, [ops.full_like(x, 1), ops.full_like(x, 0)])
    value = t if offset is None else t + (x + offset) * u
    return piecewise((degree < 0, 0), (ops.eq(degree, 0), 1), otherwise=value)


for _kind, _offset in {"t": None, "u": 0, "v": -1, "w": 1}.items():
    for _prefix in ("", "shifted_"):
        _op = getattr(aten, f"special_{_prefix}chebyshev_polynomial_{_kind}")
        pointwise(_op, operands=2)(partial(_chebyshev, _offset, bool(_prefix)))


def _by_recurrence(following: Recurrence, limit: int | None, x: Node, degree: Node) -> Node:
    known = ops.splat_value(degree)
    count = _HIGHEST_TENSOR_DEGREE if known is None else max(int(known), 0)
    count = min(count, limit or count)
    x, degree = _broadcast(x, degree)

    def step(k: Node, current: Node, previous: Node) -> list[Node]:
        advanced = following(ops.convert(k, x.dtype), x, current, previous)
        return [ops.select(k < degree, advanced, current), current]

    value = ops.repeat(count, step, [ops.full_like(x, 1), ops.full_like(x, 0)])[0]
    return piecewise((degree < 0, 0), (degree > count, math.nan), otherwise=value)


@pointwise(aten.special_hermite_polynomial_h, operands=2)
def hermite_h(x: Node, degree: Node) -> Node:
    return _by_recurrence(lambda k, x, p, q: 2 * (x * p - k * q), _HIGHEST_HERMITE_DEGREE, x, degree)


@pointwise(aten.special_hermite_polynomial_he, operands=2)
def hermite_he(x: Node, degree: Node) -> Node:
    return _by_recurrence(lambda k, x, p, q: x * p - k * q, _HIGHEST_HERMITE_DEGREE, x, degree)


@pointwise(aten.special_laguerre_polynomial_l, operands=2)
def laguerre(x: Node, degree: Node) -> Node:
    return _by_recurrence(lambda k, x, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1), None, x, degree)


@pointwise(aten.special_legendre_polynomial_p, operands=2)
def legendre(x: Node, degree: Node) -> Node:
    return _by_recurrence(lambda k, x, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1), None, x, degree)
