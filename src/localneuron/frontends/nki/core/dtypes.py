"""Convert NumPy's dtypes and Python's numbers to the engines' types."""

from typing import Any

import ml_dtypes
import numpy as np

from localneuron.frontends.nki.core.loop_index import LoopIndex, Predicate, concrete
from localneuron.kernels.errors import KernelTypeError
from localneuron.kernels.formats import COMMON, STORAGE, cast

bfloat16, float8_e4m3, float8_e5m2 = STORAGE["bf16"], STORAGE["f8E4M3"], STORAGE["f8E5M2"]
tfloat32 = np.dtype("V4")  # NumPy cannot compute with it. Its bits are those of an fp32 number.
SHOWN = {name: STORAGE[name] for name in COMMON} | {"tf32": tfloat32}
# No engine has these, so the nearest type stands in.
NARROWED = {
    np.dtype(np.float64): "f32",
    np.dtype(np.int64): "i32",
    np.dtype(np.uint64): "ui32",
    np.dtype(ml_dtypes.float8_e4m3fn): "f8E4M3",
}
_NAMES: dict[Any, str] = {dtype: name for name, dtype in SHOWN.items()} | NARROWED
NUMBERS = (int, float, np.generic, LoopIndex, Predicate)


def name_of(dtype: Any) -> str:
    try:
        name = _NAMES.get(dtype) or (_NAMES.get(np.dtype(dtype)) if dtype is not None else None)
    except TypeError:
        name = None
    if name is None:
        raise KernelTypeError(
            f"Unsupported data type: {dtype!r}",
            cause="a tile holds bool, an integer of up to 32 bits, or a float of up to 32 bits",
            fix="Name a type of nki.language or of NumPy, such as nl.bfloat16 or np.float32.",
        )
    return name


def type_of_number(number: Any) -> str:
    """Return a number's type. Python's own numbers count as the widest type of their kind."""
    if isinstance(number := concrete(number), np.generic):
        return name_of(number.dtype)
    return "ui8" if isinstance(number, bool) else "i32" if isinstance(number, int) else "f32"


def unboxed(value: Any) -> Any:
    """Return a 0-d array as a number, and anything else unchanged."""
    return value[()] if type(value) is np.ndarray and not value.ndim else value


def immediate(number: Any) -> int | float:
    """Return a number that is to be part of an instruction, and refuse anything else."""
    number = concrete(unboxed(number))
    if not isinstance(number, NUMBERS):
        raise KernelTypeError(
            f"Expected a compile-time number, but got '{type(number).__name__}' instead.",
            cause="this value is part of the instruction itself",
            fix="Fill a tile from another with [...] =, and choose between two with nl.where.",
        )
    return int(number) if isinstance(number, int | np.integer | np.bool_) else float(number)


def stored(array: np.ndarray) -> np.ndarray:
    """Convert a user's array to the type in which a kernel's memory holds it."""
    if array.dtype == tfloat32:
        return array.view(np.float32)
    with np.errstate(all="ignore"):
        return array.astype(STORAGE[name_of(array.dtype)], copy=False)


def static_cast(array: Any, dtype: Any) -> np.ndarray:
    """Convert an array on the host, to or from types that NumPy lacks."""
    array = np.asarray(array)
    array = array.view(np.float32) if array.dtype == tfloat32 else array
    with np.errstate(all="ignore"):
        return cast(array, "tf32").view(tfloat32) if np.dtype(dtype) == tfloat32 else array.astype(dtype)


def sizeinbytes(dtype: Any) -> int:
    return np.dtype(dtype).itemsize


def finfo(dtype: Any) -> Any:
    return ml_dtypes.finfo(STORAGE[name_of(dtype)])
