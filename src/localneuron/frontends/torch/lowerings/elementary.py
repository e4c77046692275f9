"""Elementary functions that StableHLO lacks, written so that nothing overflows or cancels on the way."""

import math

from localneuron.frontends.torch.lowerings.approximation import piecewise
from localneuron.frontends.torch.lowerings.float_bits import copysign, split_exponent, times_power_of_two
from localneuron.frontends.torch.lowerings.pointwise import pointwise, trunc
from localneuron.frontends.torch.lowerings.registry import aten
from localneuron.graph import ops
from localneuron.graph.ir import Node

_LN2 = math.log(2)
# Beside this number's square, 1 is lost in fp32.
_LARGE = 2.0**13


def log1p(x: Node) -> Node:
    return ops.unary("log_plus_one", x)


def expm1(x: Node) -> Node:
    return ops.unary("exponential_minus_one", x)


def nearest_integer(x: Node) -> Node:
    return ops.unary("round_nearest_even", x)


def is_odd(whole: Node) -> Node:
    return ops.ne(ops.floor(whole * 0.5) * 2, whole)


def sin_pi(x: Node) -> Node:
    whole = nearest_integer(x)
    sine = ops.unary("sine", (x - whole) * math.pi)
    return ops.select(is_odd(whole), -sine, sine)


@pointwise(aten.sinc)
def sinc(x: Node) -> Node:
    return ops.select(ops.eq(x, 0), 1, sin_pi(x) / (x * math.pi))


def _other_leg(x: Node) -> Node:
    return ops.sqrt((1 - x) * (1 + x))


@pointwise(aten.asin)
def asin(x: Node) -> Node:
    return ops.binary("atan2", x, _other_leg(x))


@pointwise(aten.acos)
def acos(x: Node) -> Node:
    return ops.binary("atan2", _other_leg(x), x)


@pointwise(aten.atan)
def atan(x: Node) -> Node:
    return ops.binary("atan2", x, 1)


def times_exp(factor: Node, x: Node) -> Node:
    """`factor * exp(x)`, which stays finite for a while after `exp(x)` has overflowed."""
    root = ops.exp(x * 0.5)
    return factor * root * root


@pointwise(aten.cosh)
def cosh(x: Node) -> Node:
    half = times_exp(ops.full_like(x, 0.5), ops.absolute(x))
    return half + 0.25 / half


@pointwise(aten.sinh)
def sinh(x: Node) -> Node:
    size = ops.absolute(x)
    grown = expm1(size)
    return copysign(ops.select(grown > _LARGE, cosh(x), (grown + grown / (grown + 1)) * 0.5), x)


@pointwise(aten.asinh)
def asinh(x: Node) -> Node:
    size, square = ops.absolute(x), x * x
    moderate = log1p(size + square / (1 + ops.sqrt(1 + square)))
    return copysign(ops.select(size > _LARGE, ops.log(size) + _LN2, moderate), x)


@pointwise(aten.acosh)
def acosh(x: Node) -> Node:
    moderate = log1p(ops.sqrt((x - 1) * (x + 1)) + (x - 1))
    return piecewise((x < 1, math.nan), (x > _LARGE, ops.log(x) + _LN2), otherwise=moderate)


@pointwise(aten.atanh)
def atanh(x: Node) -> Node:
    return (log1p(x) - log1p(-x)) * 0.5


def _exponent_and_log(x: Node) -> tuple[Node, Node]:
    """The nearest power of two, and the natural logarithm of the rest. This keeps whole results exact."""
    mantissa, exponent = split_exponent(x)
    is_low = mantissa < math.sqrt(0.5)
    exponent = ops.convert(ops.select(is_low, exponent - 1, exponent), x.dtype)
    return exponent, ops.log(ops.select(is_low, mantissa * 2, mantissa))


@pointwise(aten.log2)
def log2(x: Node) -> Node:
    exponent, rest = _exponent_and_log(x)
    return exponent + rest * (1 / _LN2)


@pointwise(aten.log10)
def log10(x: Node) -> Node:
    exponent, rest = _exponent_and_log(x)
    leading = round(math.log10(2) * 2**12) / 2**12  # So short that its product with the exponent is exact.
    return exponent * leading + (exponent * (math.log10(2) - leading) + rest * math.log10(math.e))


@pointwise(aten.ldexp.Tensor, operands=2)
def ldexp(x: Node, exponent: Node) -> Node:
    whole = ops.select(ops.unary("is_finite", exponent), trunc(exponent), 0)
    return times_power_of_two(x, whole) * ops.exp((exponent - whole) * _LN2)


@pointwise(aten.exp2)
def exp2(x: Node) -> Node:
    x = ops.clamp(x, -200, 200)
    whole = nearest_integer(x)
    return times_power_of_two(ops.exp((x - whole) * _LN2), whole)


@pointwise(aten.hypot, operands=2)
def hypot(x: Node, y: Node) -> Node:
    x, y = ops.absolute(x), ops.absolute(y)
    larger = ops.maximum(x, y)
    one = ops.full_like(larger, 1)
    scale = piecewise((larger > 2.0**40, 2.0**-80), (larger < 2.0**-40, 2.0**80), otherwise=one)
    length = ops.sqrt((x * scale) * (x * scale) + (y * scale) * (y * scale)) / scale
    return ops.select(ops.eq(x, math.inf) | ops.eq(y, math.inf), math.inf, length)


def _gap(x: Node, y: Node) -> Node:
    """Zero between equal infinities too."""
    return ops.select(ops.eq(x, y), 0, ops.absolute(x - y))


@pointwise(aten.logaddexp, operands=2)
def logaddexp(x: Node, y: Node) -> Node:
    return ops.maximum(x, y) + log1p(ops.exp(-_gap(x, y)))


@pointwise(aten.logaddexp2, operands=2)
def logaddexp2(x: Node, y: Node) -> Node:
    return ops.maximum(x, y) + log1p(exp2(-_gap(x, y))) * (1 / _LN2)
