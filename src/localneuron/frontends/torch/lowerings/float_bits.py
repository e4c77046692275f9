"""Operators on the sign, exponent and mantissa of a float. Doubles count as fp32, as on the device."""

import math

from localneuron.frontends.torch.lowerings.approximation import piecewise
from localneuron.frontends.torch.lowerings.pointwise import pointwise
from localneuron.frontends.torch.lowerings.registry import aten, lowers
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType, is_narrow_float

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
