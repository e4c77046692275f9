"""The engines' element types, by their StableHLO names and `tf32`: storage, rounding and promotion."""

from functools import cache

import numpy as np

from localneuron import differences
from localneuron.graph.types import NUMPY_TYPES

differences.Matched("A kernel's casts to integers round to nearest even, and saturate.")

COMMON = "i1 i8 ui8 i16 ui16 i32 ui32 f8E4M3 f8E5M2 f16 bf16 f32".split()  # To every core and every language.
# The types that a graph lacks, and those that hold their bits. The last four are MX's scale and elements.
_HELD_AS = {"tf32": "f32", "f8E8M0": "ui8", "f8E4M3FNx4": "ui32", "f8E5M2x4": "ui32", "f4E2M1FNx4": "ui16"}
STORAGE = {name: NUMPY_TYPES[_HELD_AS.get(name, name)] for name in (*COMMON, "i64", "f8E4M3FN", *_HELD_AS)}
ITEMSIZES = {name: dtype.itemsize for name, dtype in STORAGE.items()}
# The bits of exponent and of mantissa, from the narrowest type up. The wider range wins a tie.
FLOATS = {"f8E4M3": (4, 3), "f8E5M2": (5, 2), "bf16": (8, 7), "f16": (5, 10), "tf32": (8, 10), "f32": (8, 23)}
INTEGERS = {"i1": (0, 1)} | {
    name: (int(np.iinfo(STORAGE[name]).min), int(np.iinfo(STORAGE[name]).max))
    for name in "ui8 i8 ui16 i16 ui32 i32".split()
}
_TF32_DROPPED = 13


def in_graph(dtype: str) -> str:
    return _HELD_AS.get(dtype, dtype)


@cache
def promoted(a: str, b: str) -> str:
    """Return the narrowest type that holds both. A float wins over any integer."""
    if (a in FLOATS) != (b in FLOATS):
        return a if a in FLOATS else b
    if a in FLOATS:
        if {a, b} == {"f16", "bf16"}:
            return "f32"
        exponent, mantissa = map(max, FLOATS[a], FLOATS[b])
        return next(name for name, (e, m) in FLOATS.items() if e >= exponent and m >= mantissa)
    low, high = min(INTEGERS[a][0], INTEGERS[b][0]), max(INTEGERS[a][1], INTEGERS[b][1])
    return next((name for name, (lo, hi) in INTEGERS.items() if lo <= low and hi >= high), "f32")


def cast(values: np.ndarray, dtype: str) -> np.ndarray:
    """Convert as an engine does: through fp32, rounding to nearest even, and saturating to an integer."""
    storage = STORAGE[dtype]
    if values.dtype == storage and dtype != "tf32":
        return values
    values = values.astype(np.float32, copy=False)
    if dtype == "tf32":
        bits = values.view(np.uint32)
        half = np.uint32(2 ** (_TF32_DROPPED - 1) - 1) + (bits >> _TF32_DROPPED & 1)
        rounded = ((bits + half) >> _TF32_DROPPED << _TF32_DROPPED).view(np.float32)
        return np.where(np.isnan(values), values, rounded)
    if dtype in INTEGERS and dtype != "i1":
        values = np.clip(np.rint(np.nan_to_num(values.astype(np.float64))), *INTEGERS[dtype])
    return values.astype(storage, copy=False)
