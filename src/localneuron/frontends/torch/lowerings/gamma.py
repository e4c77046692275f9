"""The gamma function's family: its logarithm and derivatives, Hurwitz's zeta, and the incomplete ratios."""

import math

from localneuron.frontends.torch.lowerings.approximation import fitted, piecewise, polynomial
from localneuron.frontends.torch.lowerings.elementary import is_odd, nearest_integer, sin_pi
from localneuron.frontends.torch.lowerings.error_functions import erfc
from localneuron.frontends.torch.lowerings.pointwise import pointwise
from localneuron.frontends.torch.lowerings.registry import as_operand, aten, lowers
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType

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
