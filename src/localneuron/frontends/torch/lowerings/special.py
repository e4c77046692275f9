"""`torch.special`: the error, gamma, Bessel and Airy functions, and orthogonal polynomials."""

import math
from collections.abc import Callable
from functools import cache, partial
from statistics import NormalDist

import numpy as np

from localneuron.frontends.torch.lowerings.elementary import (
    expm1,
    fitted,
    is_odd,
    log1p,
    nearest_integer,
    piecewise,
    polynomial,
    sin_pi,
    times_exp,
)
from localneuron.frontends.torch.lowerings.pointwise import pointwise
from localneuron.frontends.torch.lowerings.registry import as_operand, aten, lowers
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType

# The error function's relatives, and the normal distribution.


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


# The gamma function's family: its logarithm and derivatives, Hurwitz's zeta, and the incomplete ratios.


_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66}
_STIRLING_FROM = 3
# Terms that are summed one by one, to bring an argument within reach of an asymptotic series.
_DIRECT_TERMS = 6
# Above this `a` and near the peak, the incomplete ratios would need more terms than they are given.
_UNIFORM_FROM = 50
_INCOMPLETE_TERMS = 56


def _is_whole(x: Node) -> Node:
    return ops.eq(x, ops.floor(x))


def _stirling_correction(x: Node) -> Node:
    return polynomial(1 / (x * x), [b / (k * (k - 1)) for k, b in _BERNOULLI.items()]) / x


def _lgamma_without_zeros(x: float) -> float:
    return math.lgamma(x) / ((x - 1) * (x - 2))


def _lgamma_of_positive(x: Node) -> Node:
    is_small = x < 1
    factor = fitted(_lgamma_without_zeros, ops.select(is_small, x + 1, x), 1, _STIRLING_FROM, 13)
    near = ops.select(is_small, x * (x - 1) * factor - ops.log(x), ops.absolute(x - 1) * (x - 2) * factor)
    far = (x - 0.5) * (ops.log(x) - 1) + (_stirling_correction(x) + (math.log(2 * math.pi) - 1) / 2)
    return piecewise((ops.eq(x, 1), 0), (x < _STIRLING_FROM, near), otherwise=far)


@pointwise(aten.lgamma)
def lgamma(x: Node) -> Node:
    size = ops.absolute(x)
    direct = _lgamma_of_positive(size)
    reflected = -ops.log(ops.absolute(sin_pi(x)) * (1 / math.pi)) - (direct + ops.log(size))
    return piecewise((x > 0, direct), (_is_whole(x), math.inf), otherwise=reflected)


@pointwise(aten.digamma)
def digamma(x: Node) -> Node:
    positive = ops.select(x < 0, 1 - x, x)
    far = positive + _DIRECT_TERMS
    series = polynomial(1 / (far * far), [0, *(b / k for k, b in _BERNOULLI.items())])
    total = ops.log(far) - 0.5 / far - series
    for k in reversed(range(_DIRECT_TERMS)):
        total -= 1 / (positive + k if k else positive)
    reflected = total - math.pi / ops.unary("tan", (x - nearest_integer(x)) * math.pi)
    return piecewise((x >= 0, total), (_is_whole(x), math.nan), otherwise=reflected)


def _zeta_of_positive(s: Node, q: Node) -> Node:
    """The Euler-Maclaurin formula."""
    far = q + _DIRECT_TERMS
    term = ops.binary("power", far, -s)
    total = ops.binary("power", far, 1 - s) / (s - 1) + term * 0.5
    term = term * s / far
    for k, bernoulli in _BERNOULLI.items():
        total += term * (bernoulli / math.factorial(k))
        term = term * (s + (k - 1)) / far * (s + k) / far
    for k in reversed(range(_DIRECT_TERMS)):
        total += ops.binary("power", q + k, -s)
    return total


@pointwise(aten.special_zeta, operands=2)
def zeta(s: Node, q: Node) -> Node:
    start = ops.select(q > 0, q, q - ops.floor(q))
    positive_terms = _zeta_of_positive(s, start)
    negative_terms = _zeta_of_positive(s, ops.unary("ceil", q) - q) - _zeta_of_positive(s, 1 - q)
    return piecewise(
        (ops.eq(s, 1), math.inf),
        (s < 1, math.nan),
        (ops.eq(s, math.inf) & (q > 0), ops.binary("power", q, -s)),
        (q > 0, positive_terms),
        (_is_whole(q), math.inf),
        (_is_whole(s), positive_terms + ops.select(is_odd(s), -negative_terms, negative_terms)),
        otherwise=ops.full_like(positive_terms, math.nan),
    )


@lowers(aten.polygamma)
def polygamma(out: TensorType, n: int, x: Node) -> Node:
    x = as_operand(x, out.dtype)
    if n == 0:
        return digamma(x)
    return zeta(ops.full_like(x, n + 1), x) * -math.prod(-float(k) for k in range(1, n + 1))


# The incomplete ratios. Their `excess` is x / a - 1, and `eta` is as in Temme's uniform expansion.


def _eta_over_excess(excess: float) -> float:
    return math.sqrt(2 * (excess - math.log1p(excess))) / abs(excess)


def _temme_first(excess: float) -> float:
    return (1 - 1 / _eta_over_excess(excess)) / excess


def _temme_second(excess: float) -> float:
    return (_eta_over_excess(excess) ** -3 - 1 - excess - excess**2 / 12) / excess**3


def _series_and_fraction(a: Node, x: Node) -> list[Node]:
    """The lower ratio's power series and the upper one's continued fraction, each from its last term."""

    def step(i: Node, series: Node, fraction: Node) -> list[Node]:
        k = ops.convert(_INCOMPLETE_TERMS - i, x.dtype)
        return [1 + series * x / (a + k), (x - a) + (2 * k - 1) + k * ((a - k) / fraction)]

    return ops.repeat(_INCOMPLETE_TERMS, step, [ops.full_like(x, 1), x - a + 2 * _INCOMPLETE_TERMS])


def _smaller_ratio(a: Node, x: Node) -> tuple[Node, Node]:
    """The ratio that can be computed without cancellation, and whether that is the lower one."""
    excess = (x - a) / a
    a, x = ops.broadcast_to(a, excess.shape), ops.broadcast_to(x, excess.shape)
    is_near = ops.absolute(excess) < 0.5
    eta = excess * fitted(_eta_over_excess, excess, -0.5, 0.5, 11)
    decay = ops.select(is_near, a * eta * eta * 0.5, (x - a) - a * ops.log(x / a))
    gaussian = ops.exp(-decay) * ops.rsqrt(a) * (2 * math.pi) ** -0.5
    leading = ops.select(  # x**a * exp(-x) / gamma(a + 1)
        a < _STIRLING_FROM,
        ops.exp(a * ops.log(x) - x - _lgamma_of_positive(a + 1)),
        gaussian * ops.exp(-_stirling_correction(a)),
    )
    is_lower = ops.select(a > _UNIFORM_FROM, x < a, x < a + 1)
    series, fraction = _series_and_fraction(a, x)
    skew = fitted(_temme_first, excess, -0.5, 0.5, 9) + fitted(_temme_second, excess, -0.5, 0.5, 5) / a
    uniform = erfc(ops.absolute(eta) * ops.sqrt(a * 0.5)) * 0.5 + gaussian * ops.select(is_lower, -skew, skew)
    ratio = piecewise(
        ((a < 0) | (x < 0) | (ops.eq(a, x) & (ops.eq(a, 0) | ops.eq(a, math.inf))), math.nan),
        (ops.eq(ops.maximum(a, x), math.inf) | ops.eq(ops.minimum(a, x), 0), 0),
        (is_near & (a > _UNIFORM_FROM), uniform),
        (is_lower, leading * series),
        otherwise=leading * a / fraction,
    )
    return ratio, is_lower & ops.ne(a, 0)


@pointwise(aten.igamma, operands=2)
def igamma(a: Node, x: Node) -> Node:
    ratio, is_lower = _smaller_ratio(a, x)
    return ops.select(is_lower, ratio, 1 - ratio)


@pointwise(aten.igammac, operands=2)
def igammac(a: Node, x: Node) -> Node:
    ratio, is_lower = _smaller_ratio(a, x)
    return ops.select(is_lower, 1 - ratio, ratio)


# Bessel and Airy functions: power series near zero, and further out a slow factor fitted in 1/x.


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


# Orthogonal polynomials. As in PyTorch, a degree is truncated, and a negative one gives zero.


# A loop's length is fixed, so a degree that is given as a tensor needs a limit. Beyond it the result is NaN.
_MAX_TENSOR_DEGREE = 1024
_MAX_HERMITE_DEGREE = 128  # PyTorch's own limit in fp32.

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
    count = _MAX_TENSOR_DEGREE if known is None else max(int(known), 0)
    count = min(count, limit or count)
    x, degree = _broadcast(x, degree)

    def step(k: Node, current: Node, previous: Node) -> list[Node]:
        advanced = following(ops.convert(k, x.dtype), x, current, previous)
        return [ops.select(k < degree, advanced, current), current]

    value = ops.repeat(count, step, [ops.full_like(x, 1), ops.full_like(x, 0)])[0]
    return piecewise((degree < 0, 0), (degree > count, math.nan), otherwise=value)


@pointwise(aten.special_hermite_polynomial_h, operands=2)
def hermite_h(x: Node, degree: Node) -> Node:
    return _by_recurrence(lambda k, x, p, q: 2 * (x * p - k * q), _MAX_HERMITE_DEGREE, x, degree)


@pointwise(aten.special_hermite_polynomial_he, operands=2)
def hermite_he(x: Node, degree: Node) -> Node:
    return _by_recurrence(lambda k, x, p, q: x * p - k * q, _MAX_HERMITE_DEGREE, x, degree)


@pointwise(aten.special_laguerre_polynomial_l, operands=2)
def laguerre(x: Node, degree: Node) -> Node:
    return _by_recurrence(lambda k, x, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1), None, x, degree)


@pointwise(aten.special_legendre_polynomial_p, operands=2)
def legendre(x: Node, degree: Node) -> Node:
    return _by_recurrence(lambda k, x, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1), None, x, degree)
