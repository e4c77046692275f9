"""Deterministic sums: always in rank order, with half types accumulated in float32."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_HALVES = frozenset((np.dtype(np.float16), BFLOAT16))


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def accumulator(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype in _HALVES else dtype


@np.errstate(all="ignore")
def add_into_first(arrays: Sequence[np.ndarray]) -> np.ndarray:
    first = arrays[0]
    total = first.astype(np.float32) if first.dtype in _HALVES else first
    for array in arrays[1:]:
        total += array
    if total is not first:
        first[:] = total
    return first


@np.errstate(all="ignore")
def divide(total: np.ndarray, divisor: int, out: np.ndarray) -> None:
    """Divide a sum into `out`. Integers round down, and the average of booleans is their `or`."""
    kind = out.dtype.kind
    if divisor == 1 or kind == "b":
        out[:] = total
    elif kind in "iu":
        np.floor_divide(total, np.int64(divisor), out=out, casting="unsafe")
    elif out.dtype in _HALVES:
        out[:] = total.astype(np.float32) / divisor
    else:
        np.divide(total, divisor, out=out)
