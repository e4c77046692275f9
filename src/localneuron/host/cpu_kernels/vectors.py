"""Vector code for CPU kernels: loads, stores, bf16 rounding and StableHLO's elementwise operators.

Arithmetic is exact IEEE. Exponentials, logarithms, `erf` and `tanh` are within 4 ULPs, as XLA's are.
"""

import math
import struct
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np

from localneuron.host.cpu_kernels.llvm import Function, Index, Value, Variable, vector

WORD = 4  # Bytes. A word is one fp32 number, or two bf16 ones that follow each other.
HIGH_HALF = -(2**16)
_QUIET = 2**22
_LANES_WITH_FAST_MASKS = 16  # With AVX2, a load or a store with a mask can be slow.
_STORED = {"f32": "i32", "bf16": "i16", "i1": "i8"}


@dataclass(frozen=True)
class Processor:
    """The vector unit that kernels are generated for."""

    lanes: int
    registers: int
    multiplies_bf16: bool = False

    @property
    def floats(self) -> str:
        return vector(self.lanes, "float")

    @property
    def words(self) -> str:
        return vector(self.lanes, "i32")

    @property
    def features(self) -> str:
        wide = ",+avx512f,+avx512bw,+avx512dq,+avx512vl" if self.lanes == 16 else ""
        return f"+avx2,+fma,+bmi2{wide}{',+avx512bf16' if self.multiplies_bf16 else ''}"


def counting(code: Function, lanes: int) -> Value:
    """Return a vector of 0, 1, 2 and so on."""
    return Value(code, vector(lanes, "i32"), f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>")


def in_each_lane(x: Value, lanes: int) -> Value:
    """Spread an index over a vector of i32."""
    return x.cast("trunc", "i32").spread(lanes)


def first_lanes(code: Function, lanes: int, count: Index) -> Value:
    return counting(code, lanes) < in_each_lane(code.index(count).at_most(lanes), lanes)


def load_part(address: Value, type: str, count: Index | None) -> Value:
    """Load a vector of integers. The lanes from `count` on are zero, and their memory is not read."""
    if count is None:
        return address.load(type)
    code = address.code
    zeros = code.constant(0, type)
    name, mask = f"llvm.masked.load.v{zeros.lanes}{zeros.element}.p0", first_lanes(code, zeros.lanes, count)
    return code.call(type, name, address, code.constant(2, "i32"), mask, zeros)


def store_part(address: Value, value: Value, count: Value | None) -> None:
    if count is None:
        return address.store(value)
    code, is_part = address.code, count < value.lanes
    if value.lanes < _LANES_WITH_FAST_MASKS:
        with code.when(is_part.equals(0)):
            address.store(value)
    with code.when(is_part) if value.lanes < _LANES_WITH_FAST_MASKS else nullcontext():
        name = f"llvm.masked.store.v{value.lanes}{value.element}.p0"
        mask = first_lanes(code, value.lanes, count)
        code.call("void", name, value, address, code.constant(2, "i32"), mask)


def load(address: Value, dtype: str, lanes: int, count: Value | None) -> Value:
    """Load floats as fp32, or booleans as a mask."""
    code, type = address.code, vector(lanes, _STORED[dtype])
    if count is None or lanes >= _LANES_WITH_FAST_MASKS:
        bits = load_part(address, type, count)
    else:
        loaded, is_part = Variable(code.constant(0, type)), count < lanes
        with code.when(is_part.equals(0)):
            loaded.set(address.load(type))
        with code.when(is_part):
            loaded.set(load_part(address, type, count))
        bits = loaded.get()
    return bits.compare("icmp ne", 0) if dtype == "i1" else as_floats(bits)


def store(address: Value, x: Value, dtype: str, count: Value | None) -> None:
    """Store a mask, or a vector of fp32. To be stored as bf16, that must have been rounded already."""
    if dtype == "i1":
        return store_part(address, x.cast("zext", "i8"), count)
    bits = x.cast("bitcast", "i32")
    store_part(address, bits if dtype == "f32" else (bits >> 16).cast("trunc", "i16"), count)


def same(like: Value, number: float) -> Value:
    """Return a constant fp32 vector with `number` in each lane."""
    bits = struct.unpack("Q", struct.pack("d", float(np.float32(number))))[0]
    return Value(like.code, like.type, f"splat (float 0x{bits:016X})")


def as_floats(bits: Value) -> Value:
    return (bits if bits.element == "i32" else bits.cast("zext", "i32") << 16).cast("bitcast", "float")


def rounded_to_bf16(x: Value, by_instruction: bool = False) -> Value:
    """Round to the nearest bf16, with ties to even. The instruction takes a subnormal number for zero."""
    if by_instruction and x.lanes in (16, 32):
        parts = [x.shuffle(x, range(first, first + 16)) for first in range(x.lanes - 16, -1, -16)]
        name = f"llvm.x86.avx512bf16.cvtne{'2' * (len(parts) - 1)}ps2bf16.512"
        return as_floats(x.code.call(vector(x.lanes, "bfloat"), name, *parts).cast("bitcast", "i16"))
    bits = x.cast("bitcast", "i32")
    nearest = bits + 0x7FFF + ((bits >> 16) & 1)
    return as_floats(x.compare("fcmp uno", x).select(bits | _QUIET, nearest) & HIGH_HALF)


def multiply_add(x: Value, y: Value, total: Value) -> Value:
    return x.code.call(x.type, f"llvm.fma.v{x.lanes}f32", x, y, total)


def multiply_add_pairs(x: Value, y: Value, total: Value) -> Value:
    """Multiply words of two bf16 values, and add both products of each word to its lane."""
    halves = vector(2 * x.lanes, "bfloat")
    return x.code.call(
        total.type, "llvm.x86.avx512bf16.dpbf16ps.512", total, x.bitcast(halves), y.bitcast(halves)
    )


def prefetch(address: Value) -> None:
    """Prefetch into the L2 cache."""
    code = address.code
    code.call("void", "llvm.prefetch.p0", address, *(code.constant(n, "i32") for n in (0, 2, 1)))


def transposed(rows: list[Value]) -> list[Value]:
    """Transpose a square of vectors. Each round swaps the off-diagonal quarters of larger squares."""
    lanes = len(rows)
    for half in (2**power for power in range(lanes.bit_length() - 1)):
        upper = [lane + lanes - half if lane & half else lane for lane in range(lanes)]
        lower = [pick + half for pick in upper]
        rows = [
            rows[row - half].shuffle(rows[row], lower)
            if row & half
            else rows[row].shuffle(rows[row + half], upper)
            for row in range(lanes)
        ]
    return rows


PREDICATES = {"EQ": "oeq", "NE": "une", "LT": "olt", "LE": "ole", "GT": "ogt", "GE": "oge"}

# Fitted for the least relative error. The lowest power comes first.
_EXP = (1, 1, 0.499999885, 0.166665178, 0.0416695456, 0.00836899241, 0.00137510965)
_ERF_ABOVE = (1.12837911, 0.190406963, 0.0527487919, 0.00376563938, 0.000284883427, 2.05008632e-06)
_ERF_BELOW = (1, 0.502076507, 0.114109322, 0.0149692614, 0.00116254133, 3.80917409e-05)
_TANH_ABOVE = (1, 0.133797199, 0.00349403638, 2.05835095e-05, 1.33191076e-08)
_TANH_BELOW = (1, 0.467130363, 0.0258710813, 0.000328309572, 7.76203478e-07)
_ATANH = (0, *(2 / n for n in (3, 5, 7, 9)))
_EXPM1 = tuple(1 / math.factorial(n) for n in range(1, 10))
_LN2_HIGH = 0.693359375  # So few bits that its multiples are exact.
_WHOLE = 1.5 * 2**23  # Adding it leaves a whole number in the lowest bits.


def _intrinsic(name: str, *operands: Value) -> Value:
    x = operands[0]
    return x.code.call(x.type, f"llvm.{name}.v{x.lanes}f32", *operands)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = same(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, same(x, coefficient))
    return total


def _between(x: Value, low: float, high: float) -> Value:
    """Clamp `x`, keeping NaNs."""
    x = x.compare("fcmp olt", same(x, low)).select(same(x, low), x)
    return x.compare("fcmp ogt", same(x, high)).select(same(x, high), x)


def _exponential(x: Value) -> Value:
    x = _between(x, -89, 89)
    shifted = multiply_add(x, same(x, 1 / math.log(2)), same(x, _WHOLE))
    whole = shifted.apply("fsub", same(x, _WHOLE))
    rest = multiply_add(whole, same(x, _LN2_HIGH - math.log(2)), multiply_add(whole, same(x, -_LN2_HIGH), x))
    if x.lanes == 16:
        options = x.code.constant(-1, "i16"), x.code.constant(4, "i32")  # Every lane, and the usual rounding.
        return x.code.call(
            x.type, "llvm.x86.avx512.mask.scalef.ps.512", _polynomial(rest, _EXP), whole, x, *options
        )
    # The power of two is applied in halves, since it may lie just outside the range of fp32.
    power = shifted.cast("bitcast", "i32") - same(x, _WHOLE).cast("bitcast", "i32") + 254
    half = power >> 1
    return (
        _polynomial(rest, _EXP)
        .apply("fmul", as_floats(half << 23))
        .apply("fmul", as_floats(power - half << 23))
    )


def _log(x: Value) -> Value:
    bits = x.cast("bitcast", "i32")
    power = (bits - same(x, math.sqrt(0.5)).cast("bitcast", "i32")).apply("ashr", 23)
    rest = as_floats(bits - (power << 23)).apply("fsub", same(x, 1))
    ratio = rest.apply("fdiv", rest + same(x, 2))
    # The series of 2 * atanh(ratio), whose first term is `rest - ratio * rest`.
    tail = _polynomial(ratio.apply("fmul", ratio), _ATANH).apply("fsub", rest)
    y = multiply_add(power.cast("sitofp", "float"), same(x, math.log(2)), multiply_add(ratio, tail, rest))
    y = x.compare("fcmp olt", same(x, math.inf)).select(y, x)
    y = x.compare("fcmp olt", same(x, 0)).select(same(x, math.nan), y)
    return x.compare("fcmp oeq", same(x, 0)).select(same(x, -math.inf), y)


def _log_plus_one(x: Value) -> Value:
    """Correct the logarithm for what the sum has rounded away."""
    total = x + same(x, 1)
    lost = x.apply("fsub", total.apply("fsub", same(x, 1))).apply("fdiv", total)
    y = _log(total) + lost.compare("fcmp ord", lost).select(lost, same(x, 0))
    return x.compare("fcmp oeq", same(x, 0)).select(x, y)


def _exponential_minus_one(x: Value) -> Value:
    is_small = _intrinsic("fabs", x).compare("fcmp olt", same(x, 0.5))
    return is_small.select(_polynomial(x, _EXPM1).apply("fmul", x), _exponential(x).apply("fsub", same(x, 1)))


def _sigmoid_shaped(x: Value, above: Sequence[float], below: Sequence[float], end: float) -> Value:
    """Evaluate an odd rational function that saturates to 1 from `end` on."""
    square = x.apply("fmul", x)
    ratio = _polynomial(square, above).apply("fmul", x).apply("fdiv", _polynomial(square, below))
    is_flat = square.compare("fcmp oge", same(x, end**2))
    return _between(is_flat.select(x, ratio), -1, 1)


_maximum, _minimum = partial(_intrinsic, "maximum"), partial(_intrinsic, "minimum")

FUNCTIONS: dict[str, Callable[..., Value]] = {
    "abs": lambda x: _intrinsic("fabs", x),
    "add": lambda x, y: x + y,
    "and": lambda x, y: x & y,
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    "convert": lambda x: x.cast("uitofp", "float") if x.element == "i1" else x,
    "divide": lambda x, y: x.apply("fdiv", y),
    "erf": lambda x: _sigmoid_shaped(x, _ERF_ABOVE, _ERF_BELOW, 3.92),
    "exponential": _exponential,
    "exponential_minus_one": _exponential_minus_one,
    "log": _log,
    "log_plus_one": _log_plus_one,
    "logistic": lambda x: same(x, 1).apply("fdiv", same(x, 1) + _exponential(FUNCTIONS["negate"](x))),
    "maximum": _maximum,
    "minimum": _minimum,
    "multiply": lambda x, y: x.apply("fmul", y),
    "negate": lambda x: x.code.emit(x.type, f"fneg {x}"),
    "not": lambda x: x.equals(0),
    "or": lambda x, y: x | y,
    "rsqrt": lambda x: same(x, 1).apply("fdiv", _intrinsic("sqrt", x)),
    "select": lambda condition, x, y: condition.select(x, y),
    "sqrt": lambda x: _intrinsic("sqrt", x),
    "subtract": lambda x, y: x.apply("fsub", y),
    "tanh": lambda x: _sigmoid_shaped(x, _TANH_ABOVE, _TANH_BELOW, 9.02),
}
ON_TRUTH_VALUES = frozenset({"and", "not", "or"})
