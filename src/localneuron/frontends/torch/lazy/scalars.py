"""Turn an operator's Python scalars into graph inputs, so that a new learning rate needs no recompile."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch import private
from localneuron.frontends.torch.dtypes import element_type
from localneuron.frontends.torch.lazy.cells import Number
from localneuron.frontends.torch.lazy.data import held_types
from localneuron.frontends.torch.private import Op
from localneuron.graph.types import NUMPY_TYPES, is_narrow_float

differences.Matched(
    "Python numbers in arithmetic, comparisons, fills and dropout are inputs of a graph, and equal ones "
    "share an input. 0, 1, -1, exponents, indices and sizes are constants.",
    "real library",
)
differences.Harmless(
    "The parameters of activations, losses and distributions are constants here, so changing one is reported "
    "as a recompile that torch-xla may not need.",
    "real library",
)

_ARITHMETIC = frozenset("add addcdiv addcmul div floor_divide fmod lerp mul remainder rsub sub".split())
# These store the number in the tensor's type, or compare with it there.
_EXACT = frozenset(
    """
    clamp clamp_max clamp_min eq fill full full_like ge gt le lt masked_fill ne new_full scalar_tensor
    """.split()
)
# Larger floats are the limits that masks use, which the runtime's watch for infinities must see.
_MAX_FLOAT = 1e30
_MAX_INTEGER = 2**31 - 1

_MAX_SHARED = 128  # As in torch-xla's cache of scalars.

Lift = Callable[[Any, torch.dtype], Any]
Plan = tuple[Lift, list[int], list[str]]  # With the positions and the keywords that may hold a scalar.

_shared = lru_cache(maxsize=_MAX_SHARED, typed=True)(Number)


def is_constant(value: Any) -> bool:
    return value in (0, 1, -1)


def _number(value: Any, dtype: torch.dtype) -> Any:
    """Return a graph input for `value`, or `value` itself if it must be a constant."""
    kind = type(value)
    if kind not in (float, int) or is_constant(value):
        return value
    if kind is float or dtype.is_floating_point:
        return _shared(float(value), "f32") if abs(value) < _MAX_FLOAT else value
    return _shared(value, "i32") if abs(value) <= _MAX_INTEGER else value


def _exact(value: Any, dtype: torch.dtype) -> Any:
    lifted = _number(value, dtype)
    held = held_types().get(element_type(dtype), element_type(dtype))
    if lifted is value or not is_narrow_float(held):
        return lifted
    # Rounded here, since stochastic rounding would give each use another value.
    with np.errstate(over="ignore"):
        return _shared(float(np.array(value).astype(NUMPY_TYPES[held])), "f32")


def _probability(value: Any, dtype: torch.dtype) -> Any:
    return _number(value, dtype) if 0 <= value <= 1 else value  # The lowering refuses the others.


def _dtype_of(args: tuple, kwargs: dict[str, Any]) -> torch.dtype:
    """Return the dtype of the tensor that the scalars meet, or their own if there is no tensor."""
    if dtype := kwargs.get("dtype"):
        return dtype
    if isinstance(args[0], Tensor):
        return args[0].dtype
    return torch.get_default_dtype() if any(type(x) is float for x in args) else torch.int64


def plan_for(op: Op) -> Plan | None:
    """Return how an operator's scalars become inputs, or None if they stay constants."""
    declared = private.schema(op)
    name = private.base_name(op)
    lift = _number if name in _ARITHMETIC else _exact if name in _EXACT else None
    lift = _probability if name == "bernoulli" else lift
    kinds = "number", "Optional[number]", "Tensor", "float"
    numeric = [(i, argument) for i, argument in enumerate(declared.arguments) if str(argument.type) in kinds]
    positions = [i for i, argument in numeric if not argument.kwarg_only]
    return lift and (lift, positions, [argument.name for _, argument in numeric if argument.kwarg_only])


def lifted(plan: Plan, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Return the arguments with a `Number` for each scalar that can be a graph input."""
    lift, positions, names = plan
    given = args, kwargs
    for n in positions:
        if n < len(args) and not isinstance(args[n], Tensor):
            args = *args[:n], lift(args[n], _dtype_of(*given)), *args[n + 1 :]
    for name in names if kwargs else ():
        if name in kwargs and not isinstance(kwargs[name], Tensor):
            kwargs = kwargs | {name: lift(kwargs[name], _dtype_of(*given))}
    return args, kwargs
