"""The operators and activation functions that instructions take as parameters."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

Array = np.ndarray
_ERF_STEPS = 256  # In each unit.
_ERF_END = 6
_GELU_SLOPE = 1.702


@cache
def _erf_table() -> Array:
    return np.array([math.erf(i / _ERF_STEPS) for i in range(_ERF_END * _ERF_STEPS + 1)])


def _erf_dx(x: Array) -> Array:
    return 2 / math.sqrt(math.pi) * np.exp(-x * x)


def _erf(x: Array) -> Array:
    """Compute erf, which NumPy lacks, from three terms of its series around the nearest tabulated point."""
    size = np.minimum(np.abs(x), _ERF_END).astype(np.float64)
    nearest = np.rint(np.nan_to_num(size) * _ERF_STEPS)
    a = nearest / _ERF_STEPS
    d = size - a
    series = d * (1 - a * d + (2 * a * a - 1) * d * d / 3)
    return np.copysign(_erf_table()[nearest.astype(np.intp)] + _erf_dx(a) * series, x)


def _normal_cdf(x: Array) -> Array:
    return 0.5 * (1 + _erf(x * math.sqrt(0.5)))


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _softplus(x: Array) -> Array:
    return np.logaddexp(x, np.float32(0))


def _rsqrt(x: Array) -> Array:
    return 1 / np.sqrt(x)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "abs": np.abs,
    "arctan": np.arctan,
    "copy": lambda x: x,
    "erf": _erf,
    "erf_dx": _erf_dx,
    "exp": np.exp,
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_apprx_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "gelu_dx": lambda x: _normal_cdf(x) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi),
    "log": np.log,
    "mish": lambda x: x * np.tanh(_softplus(x)),
    "reciprocal": np.reciprocal,
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": _rsqrt,
    "sigmoid": _sigmoid,
    "sign": np.sign,
    "silu": lambda x: x * _sigmoid(x),
    "silu_dx": lambda x: _sigmoid(x) * (1 + x * _sigmoid(-x)),
    "sin": np.sin,
    "softplus": _softplus,
    "sqrt": np.sqrt,
    "square": np.square,
    "tanh": np.tanh,
}
# Only the top-level `nki` has these.
LATER_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu_apprx_sigmoid": lambda x: x * _sigmoid(_GELU_SLOPE * x),
    "gelu_apprx_sigmoid_dx": lambda x: ACTIVATIONS["silu_dx"](_GELU_SLOPE * x),
    "log1p": np.log1p,
}
# The compiler builds these from several instructions.
DERIVED: dict[str, Callable[[Array], Array]] = {
    "ceil": np.ceil,
    "cos": np.cos,
    "floor": np.floor,
    "negative": np.negative,
    (REDUCED_SINE := "reduced_sin"): np.sin,
    "tan": np.tan,
    "trunc": np.trunc,
}
# Outside these the scalar engine's polynomials give junk. The reciprocal's is of magnitudes.
VALID_RANGES = {
    "arctan": (-math.pi / 2, math.pi / 2),
    "log": (2.0**-64, 2.0**64),
    "reciprocal": (2.0**-42, 2.0**42),
    "rsqrt": (2.0**-87, 2.0**97),
    "sin": (-math.pi, math.pi),
    "sqrt": (2.0**-116, 2.0**118),
}


BITVEC: dict[str, Callable[..., Array]] = {
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "invert": lambda x, _: np.invert(x),
    "left_shift": np.left_shift,
    "right_shift": np.right_shift,  # Logical, since `bits` are unsigned.
}
COMPARISONS = frozenset("equal greater greater_equal less less_equal not_equal".split())
LOGICAL = frozenset("logical_and logical_or logical_xor".split())
_BINARY = [*"add divide fmod maximum minimum mod multiply power subtract".split(), *COMPARISONS, *LOGICAL]
# The unary ones ignore their second operand.
ARITHMETIC: dict[str, Callable[..., Array]] = {name: getattr(np, name) for name in _BINARY} | {
    "abs": lambda x, _: np.abs(x),
    "logical_not": lambda x, _: np.logical_not(x),
    "reciprocal": lambda x, _: np.reciprocal(x),
    "rsqrt": lambda x, _: _rsqrt(x),
}
UNARY = frozenset("abs invert logical_not reciprocal rsqrt".split())
OPERATORS = ARITHMETIC | BITVEC
# Only the top-level `nki` has these.
LATER_OPERATORS: dict[str, Callable[..., Any]] = {
    "abs_max": lambda x, y: np.where(np.abs(x) > np.abs(y), x, y),
    "abs_min": lambda x, y: np.where(np.abs(x) < np.abs(y), x, y),
    "bypass": lambda x, _: x,
    "prelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "relu": lambda x, _: np.maximum(x, 0),
    "square": lambda x, _: np.square(x),
}
EVERY_ARITHMETIC = ARITHMETIC | LATER_OPERATORS
# The legal reductions.
IDENTITIES: dict[str, Any] = {
    "add": 0,
    "bitwise_and": 2**32 - 1,
    "bitwise_or": 0,
    "bitwise_xor": 0,
    "logical_and": 1,
    "logical_or": 0,
    "logical_xor": 0,
    "maximum": -math.inf,
    "minimum": math.inf,
    "multiply": 1,
    "subtract": 0,
}


def fp32(x: Any) -> Array:
    return np.asarray(x, np.float32)


def bits(x: Any) -> Array:
    """Return the bit patterns of `x`, zero-extended to 32 bits."""
    if not isinstance(x, np.ndarray):
        return np.asarray(int(x or 0) % 2**32, np.uint32)
    return x.view(f"u{x.itemsize}").astype(np.uint32, copy=False)


def apply(name: str, x: Any, y: Any) -> Array:
    if name in BITVEC:
        return BITVEC[name](bits(x), bits(y))
    return EVERY_ARITHMETIC[name](fp32(x), fp32(0 if y is None else y))


def reduce(name: str, x: Array, axes: tuple[int, ...], keep: Array | None = None) -> Array:
    """Reduce along `axes`, which stay with size 1. Only the elements in `keep` take part."""
    x = bits(x) if name in BITVEC else fp32(x)
    if keep is not None:
        x = np.where(keep, x, x.dtype.type(IDENTITIES[name]))
    if name == "subtract":
        first = x[tuple(slice(1) if axis in axes else slice(None) for axis in range(x.ndim))]
        return 2 * first - x.sum(axes, keepdims=True)
    if name in ("abs_max", "abs_min"):
        rows = x.reshape(*x.shape[: axes[0]], -1)
        places = (np.argmax if name == "abs_max" else np.argmin)(np.abs(rows), -1, keepdims=True)
        return np.take_along_axis(rows, places, -1).reshape(x.shape[: axes[0]] + (1,) * len(axes))
    ufunc: Any = OPERATORS[name]
    return ufunc.reduce(x, axes, keepdims=True)
