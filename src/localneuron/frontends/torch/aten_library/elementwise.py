"""Kernels for elementwise operators. A maker takes a node, and gives None to leave it to XLA."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from localneuron.frontends.torch.dtypes import TORCH_DTYPES
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import NUMPY_TYPES, finite_range, is_float, is_integer, itemsize
from localneuron.host.interpreter import Kernel

Maker = Callable[[Node], Kernel | None]

# PyTorch stores and converts these, and NumPy computes in them.
WIDE_UNSIGNED = frozenset({"ui16", "ui32", "ui64"})
_FEWEST_MASKED = 4096

_ON_ALL: dict[str, tuple[Kernel, Callable[..., Any]]] = {
    "add": (torch.add, np.add),
    "and": (torch.bitwise_and, np.bitwise_and),
    "maximum": (torch.maximum, np.maximum),
    "minimum": (torch.minimum, np.minimum),
    "multiply": (torch.mul, np.multiply),
    "negate": (torch.neg, np.negative),
    "not": (torch.bitwise_not, np.invert),
    "or": (torch.bitwise_or, np.bitwise_or),
    "select": (torch.where, np.where),
    "subtract": (torch.sub, np.subtract),
    "xor": (torch.bitwise_xor, np.bitwise_xor),
    "EQ": (torch.eq, np.equal),
    "NE": (torch.ne, np.not_equal),
    "LT": (torch.lt, np.less),
    "LE": (torch.le, np.less_equal),
    "GT": (torch.gt, np.greater),
    "GE": (torch.ge, np.greater_equal),
}
_ON_FLOATS: dict[str, Kernel] = {
    "abs": torch.abs,
    "atan2": torch.atan2,
    "ceil": torch.ceil,
    "cosine": torch.cos,
    "divide": torch.div,
    "erf": torch.erf,
    "exponential": torch.exp,
    "exponential_minus_one": torch.expm1,
    "floor": torch.floor,
    "is_finite": torch.isfinite,
    "log": torch.log,
    "log_plus_one": torch.log1p,
    "logistic": torch.sigmoid,
    "power": torch.pow,
    "remainder": torch.fmod,
    "round_nearest_even": torch.round,
    "rsqrt": torch.rsqrt,
    "sign": lambda x: torch.where(x.abs() > 0, x.sign(), x),  # It keeps NaN, and the sign of zero.
    "sine": torch.sin,
    "sqrt": torch.sqrt,
    "tan": torch.tan,
    "tanh": torch.tanh,
}


def _by_numpy(function: Callable[..., Any], *operands: Tensor) -> Tensor:
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.asarray(function(*[x.numpy() for x in operands])))


def _on_all(node: Node) -> Kernel | None:
    if "TOTALORDER" in str(node.attrs.get("compare_type")):
        return None
    kernel, by_numpy = _ON_ALL[node.attrs.get("comparison_direction", node.op)]
    return partial(_by_numpy, by_numpy) if node.operands[-1].dtype in WIDE_UNSIGNED else kernel


def _select(node: Node) -> Kernel | None:
    """`torch.where` branches on each element, and so takes several times as long as masking the bits."""
    if node.size < _FEWEST_MASKED or not is_float(node.dtype):
        return _on_all(node)
    bits, dtype = TORCH_DTYPES[f"i{8 * itemsize(node.dtype)}"], TORCH_DTYPES[node.dtype]

    def kernel(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        if not any(condition.stride()):
            return x if condition[(0,) * condition.dim()] else y
        y = y.view(bits)
        return (((x.view(bits) ^ y) * condition.view(torch.uint8).to(bits)) ^ y).view(dtype)

    return kernel


def _on_floats(node: Node) -> Kernel | None:
    dtype = node.operands[0].dtype
    if is_float(dtype):
        return _ON_FLOATS[node.op]
    if node.op in ("abs", "sign") and dtype.startswith("i"):
        return torch.abs if node.op == "abs" else torch.sign
    # Zero and minus one are the divisors for which libraries differ.
    is_plain = node.op in ("divide", "remainder") and (ops.splat_value(node.operands[1]) or 0) > 0
    if not is_plain or dtype in WIDE_UNSIGNED:
        return None
    return torch.fmod if node.op == "remainder" else partial(torch.div, rounding_mode="trunc")


def _shift(node: Node) -> Kernel:
    """NumPy also shifts all bits out when the count is too large, and a negative count is such a one."""
    kind = "i" if node.op == "shift_right_arithmetic" else "u"
    viewed, dtype = f"{kind}{itemsize(node.dtype)}", NUMPY_TYPES[node.dtype]
    shift = np.left_shift if node.op == "shift_left" else np.right_shift
    return partial(_by_numpy, lambda x, y: shift(x.view(viewed), y.view(viewed)).view(dtype))


def _convert(node: Node) -> Kernel | None:
    dtype = TORCH_DTYPES[node.dtype]
    if not (is_float(node.operands[0].dtype) and is_integer(node.dtype)):
        return lambda x: x.to(dtype)
    if itemsize(node.dtype) == 8:
        return None
    low, high = finite_range(node.dtype)
    return lambda x: x.double().nan_to_num(0).clamp(low, high).to(dtype)


def _bitcast(node: Node) -> Kernel | None:
    dtype = TORCH_DTYPES[node.dtype]
    return (lambda x: x.view(dtype)) if node.shape == node.operands[0].shape else None


MAKERS: dict[str, Maker] = {
    **dict.fromkeys([*filter(str.islower, _ON_ALL), "compare"], _on_all),
    **dict.fromkeys(_ON_FLOATS, _on_floats),
    **dict.fromkeys(("shift_left", "shift_right_arithmetic", "shift_right_logical"), _shift),
    "bitcast_convert": _bitcast,
    "convert": _convert,
    "select": _select,
}
