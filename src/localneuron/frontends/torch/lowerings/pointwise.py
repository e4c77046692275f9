"""Elementwise arithmetic, comparisons and logic."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from localneuron.frontends.torch.dtypes import TORCH_DTYPES, element_type
from localneuron.frontends.torch.lazy.cells import Number
from localneuron.frontends.torch.lowerings.registry import (
    Function,
    as_operand,
    aten,
    decomposes,
    lowers,
    upcast,
)
from localneuron.graph import ops
from localneuron.graph.ir import Node, Operand
from localneuron.graph.types import TensorType, is_complex, is_float

_LARGEST_UNROLLED_POWER = 64
_EUCLID_STEPS = 47  # What the worst pair of 32-bit integers takes.


def pointwise(*targets: Any, operands: int = 1) -> Callable[[Function], Function]:
    """Register an elementwise lowering. Its first `operands` arguments arrive promoted and upcast."""

    def register(function: Function) -> Function:
        @lowers(*targets)
        def lowering(out: TensorType, *args: Any, **kwargs: Any) -> Node:
            promoted = (x if x is None else as_operand(x, out.dtype) for x in args[:operands])
            return ops.broadcast_to(function(*promoted, *args[operands:], **kwargs), out.shape)

        return function

    return register


def common_type(*operands: Operand) -> str:
    """PyTorch's promoted type of two operands."""

    def example(x: Operand) -> Any:
        if isinstance(x, Number) or not isinstance(x, Node):
            return getattr(x, "value", x)
        return torch.empty((1,) * min(x.rank, 1), dtype=TORCH_DTYPES[x.dtype], device="meta")

    return element_type(torch.result_type(*map(example, operands)))


for _op, _name in {
    aten.cos: "cosine",
    aten.erf: "erf",
    aten.exp: "exponential",
    aten.expm1: "exponential_minus_one",
    aten.log: "log",
    aten.log1p: "log_plus_one",
    aten.neg: "negate",
    aten.bitwise_not: "not",
    aten.rsqrt: "rsqrt",
    aten.sigmoid: "logistic",
    aten.sin: "sine",
    aten.sqrt: "sqrt",
    aten.tan: "tan",
    aten.tanh: "tanh",
}.items():
    pointwise(_op)(functools.partial(ops.unary, _name))

for _op, _name in {
    aten.atan2: "atan2",
    aten.bitwise_and: "and",
    aten.bitwise_or: "or",
    aten.bitwise_xor: "xor",
    aten.bitwise_left_shift: "shift_left",
    aten.fmod: "remainder",
    aten.maximum: "maximum",
    aten.minimum: "minimum",
    aten.clamp_min: "maximum",
    aten.clamp_max: "minimum",
    aten.mul: "multiply",
}.items():
    pointwise(_op, operands=2)(functools.partial(ops.binary, _name))


@lowers(aten.abs)
def absolute(out: TensorType, x: Node) -> Node:
    return ops.absolute(upcast(x))


def _rounding(name: str, x: Node) -> Node:
    return ops.unary(name, x) if is_float(x.dtype) else x


for _op, _name in {aten.floor: "floor", aten.ceil: "ceil", aten.round.default: "round_nearest_even"}.items():
    pointwise(_op)(functools.partial(_rounding, _name))


@pointwise(aten.trunc)
def trunc(x: Node) -> Node:
    return ops.select(x < 0, ops.unary("ceil", x), ops.floor(x)) if is_float(x.dtype) else x


@pointwise(aten.sign, aten.sgn)
def sign(x: Node) -> Node:
    if is_complex(x.dtype):
        return ops.unary("sign", x)
    return x if x.dtype == "i1" else ops.convert(x > 0, x.dtype) - ops.convert(x < 0, x.dtype)


@pointwise(aten.reciprocal)
def reciprocal(x: Node) -> Node:
    return 1 / x


def scaled(x: Node, factor: Operand) -> Node:
    return x if factor == 1 else x * as_operand(factor, x.dtype)


@pointwise(aten.add, operands=2)
def add(x: Node, y: Node, alpha: Operand = 1) -> Node:
    return x + scaled(y, alpha)


@pointwise(aten.sub, operands=2)
def sub(x: Node, y: Node, alpha: Operand = 1) -> Node:
    return x - scaled(y, alpha)


@pointwise(aten.rsub, operands=2)
def rsub(x: Node, y: Node, alpha: Operand = 1) -> Node:
    return sub(y, x, alpha)


def _signs_differ(rest: Node, y: Node) -> Node:
    return ops.ne(rest, 0) & ops.ne(rest < 0, y < 0)


@pointwise(aten.remainder, operands=2)
def remainder(x: Node, y: Node) -> Node:
    rest = ops.binary("remainder", x, y)
    return ops.select(_signs_differ(rest, y), rest + y, rest)


@pointwise(aten.floor_divide, operands=2)
def floor_divide(x: Node, y: Node) -> Node:
    rest = ops.binary("remainder", x, y)
    quotient = (x - rest) / y
    quotient = ops.select(_signs_differ(rest, y), quotient - 1, quotient)
    if not is_float(x.dtype):
        return quotient
    return ops.select(ops.eq(y, 0), x / y, ops.unary("round_nearest_even", quotient))


def _truncated_quotient(x: Node, y: Node) -> Node:
    quotient = x / y
    if not is_float(x.dtype):
        return quotient
    # XLA may multiply by the reciprocal, which can leave a whole quotient just short of itself.
    nearest = ops.unary("round_nearest_even", quotient)
    return ops.select(ops.eq(nearest * y, x), nearest, trunc(quotient))


@pointwise(aten.div, operands=2)
def div(x: Node, y: Node, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return floor_divide(x, y)
    return _truncated_quotient(x, y) if rounding_mode == "trunc" else x / y


def _whole_power(x: Node, exponent: int) -> Node:
    if exponent < 2:
        return x if exponent else ops.full_like(x, 1)
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


@pointwise(aten.pow, operands=2)
def power(x: Node, y: Node) -> Node:
    exponent: Any = ops.splat_value(y)
    if isinstance(exponent, complex):
        exponent = None if exponent.imag else exponent.real
    if exponent is None or not abs(exponent) <= _LARGEST_UNROLLED_POWER:
        return ops.binary("power", x, y)
    if abs(exponent) == 0.5:
        return ops.sqrt(x) if exponent > 0 else ops.rsqrt(x)
    if exponent != math.floor(exponent):
        return ops.binary("power", x, y)
    return _whole_power(x, int(exponent)) if exponent >= 0 else 1 / _whole_power(x, -int(exponent))


def _ignoring_nan(name: str, x: Node, y: Node) -> Node:
    return ops.select(ops.ne(x, x), y, ops.select(ops.ne(y, y), x, ops.binary(name, x, y)))


pointwise(aten.fmax, operands=2)(functools.partial(_ignoring_nan, "maximum"))
pointwise(aten.fmin, operands=2)(functools.partial(_ignoring_nan, "minimum"))


@pointwise(aten.angle)
def angle(x: Node) -> Node:
    return ops.select(ops.ne(x, x), x, ops.convert(x < 0, x.dtype) * math.pi)


@pointwise(aten.bitwise_right_shift, operands=2)
def right_shift(x: Node, y: Node) -> Node:
    return ops.binary("shift_right_logical" if x.dtype.startswith("u") else "shift_right_arithmetic", x, y)


# Unlike these, the operators' own checks refuse a shift that promotes a bool.
decomposes(aten.__lshift__.Scalar, aten.__lshift__.Tensor)(torch.bitwise_left_shift)
decomposes(aten.__rshift__.Scalar, aten.__rshift__.Tensor)(torch.bitwise_right_shift)


@pointwise(aten.gcd, operands=2)
def gcd(x: Node, y: Node) -> Node:
    def step(_: Node, a: Node, b: Node) -> list[Node]:
        is_done = ops.eq(b, 0)
        return [ops.select(is_done, a, b), ops.select(is_done, b, ops.binary("remainder", a, b))]

    shape = np.broadcast_shapes(x.shape, y.shape)
    return ops.absolute(ops.repeat(_EUCLID_STEPS, step, [ops.broadcast_to(v, shape) for v in (x, y)])[0])


@pointwise(aten.clamp, operands=3)
def clamp(x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    x = x if low is None else ops.maximum(x, low)
    return x if high is None else ops.minimum(x, high)


def _compare(direction: str, out: TensorType, x: Operand, y: Operand) -> Node:
    dtype = common_type(x, y)
    # A scalar is rounded to the tensor's type before the comparison.
    x, y = (as_operand(as_exact_operand(v, dtype), dtype) for v in (x, y))
    return ops.compare(direction, x, y)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    lowers(getattr(aten, _name))(functools.partial(_compare, _name.upper()))


def _logical(name: str, out: TensorType, x: Node, y: Node) -> Node:
    return ops.binary(name, ops.convert(x, "i1"), ops.convert(y, "i1"))


for _name in ("and", "or", "xor"):
    lowers(getattr(aten, f"logical_{_name}"))(functools.partial(_logical, _name))


@lowers(aten.logical_not)
def logical_not(out: TensorType, x: Node) -> Node:
    return ~ops.convert(x, "i1")


@lowers(aten.isnan)
def isnan(out: TensorType, x: Node) -> Node:
    return ops.ne(x, x)


@lowers(aten.isinf)
def isinf(out: TensorType, x: Node) -> Node:
    return ops.eq(ops.absolute(x), math.inf) if is_float(x.dtype) else ops.full(x.shape, False, "i1")


def as_exact_operand(x: Operand, dtype: str) -> Node:
    """Convert a tensor or a Python scalar to `dtype`, without upcasting it."""
    return ops.convert(x, dtype) if isinstance(x, Node) else ops.full((), x, dtype)


@lowers(aten.where.self)
def where(out: TensorType, condition: Node, x: Operand, y: Operand) -> Node:
    return ops.select(
        ops.convert(condition, "i1"), as_exact_operand(x, out.dtype), as_exact_operand(y, out.dtype)
    )


@lowers(aten.masked_fill)
def masked_fill(out: TensorType, x: Node, mask: Node, value: Operand) -> Node:
    return where(out, mask, value, x)


# The arithmetic of optimizers, whose factors change from step to step


@pointwise(aten.addcmul, operands=3)
def addcmul(x: Node, left: Node, right: Node, *, value: Operand = 1) -> Node:
    return x + scaled(left, value) * right


@pointwise(aten.addcdiv, operands=3)
def addcdiv(x: Node, numerator: Node, denominator: Node, *, value: Operand = 1) -> Node:
    return x + scaled(numerator, value) / denominator


@pointwise(aten.lerp, operands=3)
def lerp(start: Node, end: Node, weight: Node) -> Node:
    """Measured from the nearer end, so that a weight of one gives `end` exactly."""
    is_near_start = ops.absolute(weight) < 0.5
    return ops.select(is_near_start, start, end) + (end - start) * ops.select(
        is_near_start, weight, weight - 1
    )
