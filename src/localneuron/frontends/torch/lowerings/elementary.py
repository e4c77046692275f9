"""Elementary functions that StableHLO lacks, such as `asin` and `log2`, and the tools that build them."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev

from localneuron.frontends.torch.lowerings.pointwise import pointwise, trunc
from localneuron.frontends.torch.lowerings.registry import aten, lowers
from localneuron.graph import ops
from localneuron.graph.ir import Node, Operand
from localneuron.graph.types import TensorType, is_narrow_float

# Polynomials for the special functions, fitted in double precision when they are first needed.


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """The constant term comes first."""
    total = ops.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@cache
def _coefficients(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    def sampled(points: np.ndarray) -> np.ndarray:
        return np.array([function(low + (point + 1) * (high - low) / 2) for point in points])

    series: np.ndarray = chebyshev.chebinterpolate(sampled, degree)
    return list(chebyshev.cheb2poly(series))


def fitted(function: Callable[[float], float], x: Node, low: float, high: float, degree: int) -> Node:
    """`function(x)` between `low` and `high`, interpolated at Chebyshev's points, which omit the ends."""
    centred = (x - (low + high) / 2) * (2 / (high - low))
    return polynomial(centred, _coefficients(function, low, high, degree))


def piecewise(*cases: tuple[Node, Operand], otherwise: Node) -> Node:
    """The value of the first case whose condition holds."""
    for condition, value in reversed(cases):
        otherwise = ops.select(condition, value, otherwise)
    return otherwise


# Operators on the sign, exponent and mantissa of a float. Doubles count as fp32, as on the device.


_MANTISSA_BITS = 23
_EXPONENT_MASK = 0xFF << _MANTISSA_BITS
_BIAS = 127


def _bits(x: Node) -> Node:
    return ops.bitcast(ops.convert(x, "f32"), "i32")


def _from_bits(bits: Node, dtype: str) -> Node:
    return ops.convert(ops.bitcast(bits, "f32"), dtype)


@lowers(aten.signbit)
def signbit(out: TensorType, x: Node) -> Node:
    return _bits(x) < 0


@pointwise(aten.copysign, operands=2)
def copysign(x: Node, sign: Node) -> Node:
    return ops.select(_bits(sign) < 0, -ops.absolute(x), ops.absolute(x))


def split_exponent(x: Node) -> tuple[Node, Node]:
    """C's `frexp`: a mantissa whose size is from 0.5 up to 1, and an i32 exponent."""
    bits = _bits(x)
    field = ops.binary("shift_right_logical", bits & _EXPONENT_MASK, _MANTISSA_BITS)
    mantissa = _from_bits((bits & ~_EXPONENT_MASK) | (_BIAS - 1) << _MANTISSA_BITS, x.dtype)
    is_normal = (field > 0) & (field < 0xFF)
    return ops.select(is_normal, mantissa, x), ops.select(is_normal, field - (_BIAS - 1), 0)


@lowers(aten.frexp.Tensor)
def frexp(out: tuple[TensorType, ...], x: Node) -> tuple[Node, Node]:
    return split_exponent(x)


def times_power_of_two(x: Node, exponent: Node) -> Node:
    """C's `ldexp`. It takes three steps, because the power may be out of range where the product is not."""
    exponent = ops.convert(ops.clamp(ops.convert(exponent, "f32"), -300, 300), "i32")
    third = exponent / 3
    for step in (third, third, exponent - third * 2):
        x = x * _from_bits(ops.binary("shift_left", step + _BIAS, _MANTISSA_BITS), x.dtype)
    return x


@lowers(aten.nextafter)
def nextafter(out: TensorType, x: Node, toward: Node) -> Node:
    dtype, integer, width = (out.dtype, "i16", 16) if is_narrow_float(out.dtype) else ("f32", "i32", 32)
    x, toward = ops.convert(x, dtype), ops.convert(toward, dtype)
    bits, target = ops.bitcast(x, integer), ops.bitcast(toward, integer)
    # Only bits are compared, because arithmetic takes subnormal numbers for zero.
    sign = -(1 << (width - 1))
    size, target_size = bits & ~sign, target & ~sign
    stepped = piecewise(
        (ops.ne(x, x) | ops.ne(toward, toward), ops.bitcast(ops.full((), math.nan, dtype), integer)),
        (ops.eq(bits, target) | ops.eq(size | target_size, 0), target),
        (ops.eq(size, 0), (target & sign) | 1),
        (((bits ^ target) < 0) | (size > target_size), bits - 1),
        otherwise=bits + 1,
    )
    return ops.bitcast(stepped, dtype)


# Elementary functions that StableHLO lacks, written so that nothing overflows or cancels on the way.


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
