"""Make an operator's Python numbers inputs of the graph, so that a new learning rate needs no compile.

Integers from -1 to 1 stay constants, as on the device. So do the floats 0 and 1 outside arithmetic.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from localneuron.frontends.torch import private
from localneuron.frontends.torch.dtypes import element_type
from localneuron.frontends.torch.lazy.narrowing import held_types
from localneuron.frontends.torch.lowerings.registry import Number
from localneuron.frontends.torch.private import Op
from localneuron.graph.types import NUMPY_TYPES, is_narrow_float

_ARITHMETIC = frozenset("add addcdiv addcmul div floor_divide fmod lerp mul remainder rsub sub".split())
# These store the number in the tensor's type, or compare with it there.
_EXACT = frozenset(
    """
    clamp clamp_max clamp_min eq fill full full_like ge gt le lt masked_fill ne new_full scalar_tensor
    """.split()
)
# Larger floats are the limits that masks use, which the runtime's watch for infinities must see.
_LARGEST_FLOAT = 1e30
_LARGEST_INTEGER = 2**31 - 1

Lift = Callable[[Any, tuple, dict[str, Any]], Any]


def number(value: Any, *_: Any) -> Any:
    """`value` itself, unless it can be an input."""
    kind = type(value)
    if kind is float:
        return Number(value, "f32") if abs(value) < _LARGEST_FLOAT else value
    return Number(value, "i32") if kind is int and 1 < abs(value) <= _LARGEST_INTEGER else value


def _exact(value: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    lifted = value if value in (0, 1) else number(value)
    if lifted is not value and type(value) is float:
        # Rounded here, since stochastic rounding would give each use another value.
        like = args[0].dtype if isinstance(args[0], Tensor) else torch.get_default_dtype()
        dtype = element_type(kwargs.get("dtype") or like)
        if is_narrow_float(held := held_types().get(dtype, dtype)):
            with np.errstate(over="ignore"):
                lifted.value = float(np.array(value).astype(NUMPY_TYPES[held]))
    return lifted


def _power(value: Any, *_: Any) -> Any:
    """Whole and half powers are multiplications and roots."""
    return value if type(value) is not float or (2 * value).is_integer() else number(value)


@cache
def _plan(op: Op) -> tuple[Lift, list[int], list[str]] | None:
    declared = private.schema(op)
    name = declared.name.removeprefix("aten::").removesuffix("_")
    lift = number if name in _ARITHMETIC else _exact if name in _EXACT else _power if name == "pow" else None
    kinds = "number", "Optional[number]", "Tensor"
    numeric = [(i, argument) for i, argument in enumerate(declared.arguments) if str(argument.type) in kinds]
    positions = [i for i, argument in numeric if not argument.kwarg_only]
    return lift and (lift, positions, [argument.name for _, argument in numeric if argument.kwarg_only])


def lifted(op: Op, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    plan = _plan(op)
    if plan is None:
        return args, kwargs
    lift, positions, names = plan
    new = list(args)
    for position in positions:
        if position < len(args) and not isinstance(args[position], Tensor):
            new[position] = lift(args[position], args, kwargs)
    named = {
        n: lift(kwargs[n], args, kwargs) for n in names if n in kwargs and not torch.is_tensor(kwargs[n])
    }
    return tuple(new), kwargs | named
