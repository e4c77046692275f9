"""StableHLO's elementwise operators on vectors of fp32, or of truth values.

Arithmetic is exact IEEE. `exponential`, `erf` and `tanh` are within 4 units of the last place, as XLA's are.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from localneuron.host.cpu_kernels.llvm import Value
from localneuron.host.cpu_kernels.vectors import as_floats, multiply_add, same

PREDICATES = {"EQ": "oeq", "NE": "une", "LT": "olt", "LE": "ole", "GT": "ogt", "GE": "oge"}

# Fitted for the least relative error. The lowest power comes first.
_EXP = (1, 1, 0.499999885, 0.166665178, 0.0416695456, 0.00836899241, 0.00137510965)
_ERF_ABOVE = (1.12837911, 0.190406963, 0.0527487919, 0.00376563938, 0.000284883427, 2.05008632e-06)
_ERF_BELOW = (1, 0.502076507, 0.114109322, 0.0149692614, 0.00116254133, 3.80917409e-05)
_TANH_ABOVE = (1, 0.133797199, 0.00349403638, 2.05835095e-05, 1.33191076e-08)
_TANH_BELOW = (1, 0.467130363, 0.0258710813, 0.000328309572, 7.76203478e-07)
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
    """A NaN stays."""
    x = x.compare("fcmp olt", same(x, low)).select(same(x, low), x)
    return x.compare("fcmp ogt", same(x, high)).select(same(x, high), x)


def _exponential(x: Value) -> Value:
    x = _between(x, -89, 89)
    shifted = multiply_add(x, same(x, 1 / math.log(2)), same(x, _WHOLE))
    whole = shifted.apply("fsub", same(x, _WHOLE))
    rest = multiply_add(whole, same(x, _LN2_HIGH - math.log(2)), multiply_add(whole, same(x, -_LN2_HIGH), x))
    # The power of two is applied in halves, since it may lie just outside the range of fp32.
    power = shifted.cast("bitcast", "i32") - same(x, _WHOLE).cast("bitcast", "i32") + 254
    half = power >> 1
    return (
        _polynomial(rest, _EXP)
        .apply("fmul", as_floats(half << 23))
        .apply("fmul", as_floats(power - half << 23))
    )


def _sigmoid_shaped(x: Value, above: Sequence[float], below: Sequence[float], end: float) -> Value:
    """An odd function that is 1, to the precision of fp32, from `end` on."""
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
