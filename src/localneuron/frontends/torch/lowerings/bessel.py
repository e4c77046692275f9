"""Bessel and Airy functions: power series near zero, and further out a slow factor fitted in 1/x."""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from localneuron.frontends.torch.lowerings.approximation import fitted, piecewise, polynomial
from localneuron.frontends.torch.lowerings.elementary import times_exp
from localneuron.frontends.torch.lowerings.pointwise import pointwise
from localneuron.frontends.torch.lowerings.registry import aten
from localneuron.graph import ops
from localneuron.graph.ir import Node

_SERIES_UP_TO = 2
_SERIES_TERMS = 8
# The series of I has no terms that cancel, so it serves further out.
_I_SERIES_UP_TO = 8
_I_SERIES_TERMS = 16


def _hankel(order: float, inverse: complex) -> complex:
    """K(z) * exp(z) * sqrt(2z / pi) at z = 1 / `inverse`: Hankel's integral, by trapezoids in log(t)."""
    step = 0.125
    t = np.exp(np.arange(-80, 5, step))
    integrand = np.exp(-t) * t ** (order + 0.5) * (1 + t * inverse / 2) ** (order - 0.5)
    return complex(integrand.sum() * step / math.gamma(order + 0.5))


def _decaying(order: float, inverse: float) -> float:
    return _hankel(order, inverse).real


def _in_phase(order: float, inverse: float) -> float:
    return _hankel(order, inverse * 1j).real


def _out_of_phase(order: float, inverse: float) -> float:
    return _hankel(order, inverse * 1j).imag


def _growing(order: float, inverse: float) -> float:
    """I(x) * exp(-x) * sqrt(x), from Bessel's integral."""
    angles = np.linspace(0, 2 * math.pi, 2048, endpoint=False)
    return float(np.mean(np.exp((np.cos(angles) - 1) / inverse) * np.cos(order * angles)) / inverse**0.5)


@cache
def _of_order(factor: Callable[[float, float], float], order: float) -> Callable[[float], float]:
    """One object for each order, so that its fit is made once."""
    return partial(factor, order)


def _far(
    factor: Callable[[float, float], float], order: float, x: Node, start: float = _SERIES_UP_TO
) -> Node:
    return fitted(_of_order(factor, order), 1 / x, 0, 1 / start, 9)


def _wave(order: float, x: Node, lag: float) -> Node:
    """The oscillation of J and Y, about cos(x - lag). Subtracting `lag` from a large `x` would round it."""
    cosine, sine = ops.unary("cosine", x), ops.unary("sine", x)
    lagged_cosine = cosine * math.cos(lag) + sine * math.sin(lag)
    lagged_sine = sine * math.cos(lag) - cosine * math.sin(lag)
    return _far(_in_phase, order, x) * lagged_cosine - _far(_out_of_phase, order, x) * lagged_sine


def _series(order: int, x: Node, sign: int, weights: list[float]) -> Node:
    """With weights of one, J for a negative `sign` and I for a positive one."""
    terms = [w * sign**k / (math.factorial(k) * math.factorial(k + order)) for k, w in enumerate(weights)]
    total = polynomial(x * x * 0.25, terms)
    return total * x * 0.5 if order else total


def _logarithmic_series(order: int, x: Node, sign: int) -> Node:
    """What the series of Y and K share."""
    digammas = np.cumsum([-np.euler_gamma, *(1 / k for k in range(1, _SERIES_TERMS + 1))])
    weights = [(digammas[k] + digammas[k + order]) / 2 for k in range(_SERIES_TERMS)]
    return ops.log(x * 0.5) * _series(order, x, sign, [1] * _SERIES_TERMS) - _series(order, x, sign, weights)


def _with_parity(order: int, x: Node, at_size: Node) -> Node:
    return ops.select(x < 0, -at_size, at_size) if order else at_size


def bessel_j(order: int, x: Node) -> Node:
    size = ops.absolute(x)
    far = _wave(order, size, (order + 0.5) * math.pi / 2) * ops.rsqrt(size) * math.sqrt(2 / math.pi)
    near = _series(order, x, -1, [1] * _SERIES_TERMS)
    return ops.select(size < _SERIES_UP_TO, near, _with_parity(order, x, far))


def bessel_y(order: int, x: Node) -> Node:
    far = _wave(order, x, (order + 1.5) * math.pi / 2) * ops.rsqrt(x) * math.sqrt(2 / math.pi)
    near = _logarithmic_series(order, x, -1)
    near = (near - 1 / x if order else near) * (2 / math.pi)
    return piecewise((ops.eq(x, 0), -math.inf), (x < _SERIES_UP_TO, near), otherwise=far)


def bessel_i(order: int, x: Node, *, scaled: bool) -> Node:
    size = ops.absolute(x)
    near = _series(order, x, 1, [1] * _I_SERIES_TERMS)
    far = _with_parity(order, x, _far(_growing, order, size, _I_SERIES_UP_TO) * ops.rsqrt(size))
    near, far = (near * ops.exp(-size), far) if scaled else (near, times_exp(far, size))
    return ops.select(size < _I_SERIES_UP_TO, near, far)


def bessel_k(order: int, x: Node, *, scaled: bool) -> Node:
    near = _logarithmic_series(order, x, 1)
    near = near + 1 / x if order else -near
    far = _far(_decaying, order, x) * ops.rsqrt(x) * math.sqrt(math.pi / 2)
    near, far = (near * ops.exp(x), far) if scaled else (near, far * ops.exp(-x))
    return piecewise((ops.eq(x, 0), math.inf), (x < _SERIES_UP_TO, near), otherwise=far)


pointwise(aten.i0, aten.special_modified_bessel_i0)(partial(bessel_i, 0, scaled=False))
pointwise(aten.special_i1, aten.special_modified_bessel_i1)(partial(bessel_i, 1, scaled=False))
for _order in (0, 1):
    for _name, _function in {
        f"bessel_j{_order}": partial(bessel_j, _order),
        f"bessel_y{_order}": partial(bessel_y, _order),
        f"i{_order}e": partial(bessel_i, _order, scaled=True),
        f"modified_bessel_k{_order}": partial(bessel_k, _order, scaled=False),
        f"scaled_modified_bessel_k{_order}": partial(bessel_k, _order, scaled=True),
    }.items():
        pointwise(getattr(aten, f"special_{_name}"))(_function)


@pointwise(aten.special_spherical_bessel_j0)
def spherical_bessel_j0(x: Node) -> Node:
    ratio = ops.unary("sine", x) / x
    return piecewise((ops.eq(x, 0), 1), (ops.eq(ops.absolute(x), math.inf), 0), otherwise=ratio)


def _airy_series() -> list[float]:
    """From Ai(0), Ai'(0) and the equation y'' = xy."""
    terms = [3 ** (-2 / 3) / math.gamma(2 / 3), -(3 ** (-1 / 3)) / math.gamma(1 / 3), 0]
    for k in range(3, 3 * _SERIES_TERMS - 1):
        terms.append(terms[k - 3] / (k * (k - 1)))
    return terms


@pointwise(aten.special_airy_ai)
def airy_ai(x: Node) -> Node:
    root = ops.sqrt(ops.absolute(x))
    phase = ops.absolute(x) * root * (2 / 3)
    decay = _far(_decaying, 1 / 3, phase) * ops.exp(-phase) * 0.5
    far = ops.select(x > 0, decay, _wave(1 / 3, phase, math.pi / 4)) * ops.rsqrt(root * math.pi)
    near = polynomial(x, _airy_series())
    limit = ops.select(ops.unary("is_finite", x), ops.full_like(x, 0), math.nan)
    return piecewise((phase < _SERIES_UP_TO, near), (ops.eq(phase, math.inf), limit), otherwise=far)
