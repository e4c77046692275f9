"""Tensor types. An element type is its StableHLO name, such as `f32`."""

import math
from functools import lru_cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

Shape = tuple[int, ...]

NUMPY_TYPES: dict[str, np.dtype] = {
    name: np.dtype(scalar)
    for name, scalar in {
        "i1": np.bool_,
        "i8": np.int8,
        "i16": np.int16,
        "i32": np.int32,
        "i64": np.int64,
        "ui8": np.uint8,
        "ui16": np.uint16,
        "ui32": np.uint32,
        "ui64": np.uint64,
        "f8E3M4": ml_dtypes.float8_e3m4,
        "f8E4M3": ml_dtypes.float8_e4m3,
        "f8E4M3FN": ml_dtypes.float8_e4m3fn,
        "f8E5M2": ml_dtypes.float8_e5m2,
        "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
        "f8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
        "f8E8M0FNU": ml_dtypes.float8_e8m0fnu,
        "bf16": ml_dtypes.bfloat16,
        "f16": np.float16,
        "f32": np.float32,
        "f64": np.float64,
        "complex<f32>": np.complex64,
        "complex<f64>": np.complex128,
    }.items()
}
ELEMENT_TYPES: dict[np.dtype, str] = {numpy: name for name, numpy in NUMPY_TYPES.items()}


def is_float(dtype: str) -> bool:
    return dtype[0] in "fb"


def is_complex(dtype: str) -> bool:
    return dtype[0] == "c"


def is_integer(dtype: str) -> bool:
    return dtype[0] in "iu" and dtype != "i1"


def itemsize(dtype: str) -> int:
    return NUMPY_TYPES[dtype].itemsize


def is_narrow_float(dtype: str) -> bool:
    return is_float(dtype) and itemsize(dtype) < 4


def finite_range(dtype: str) -> tuple[float, float]:
    if dtype == "i1":
        return False, True
    if is_float(dtype):
        largest = float(ml_dtypes.finfo(NUMPY_TYPES[dtype]).max)
        return -largest, largest
    limits = np.iinfo(NUMPY_TYPES[dtype])
    return limits.min, limits.max


class TensorType(NamedTuple):
    shape: Shape
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * NUMPY_TYPES[self.dtype].itemsize

    def __str__(self) -> str:
        return _text(self)


@lru_cache(maxsize=4096)
def _text(type: TensorType) -> str:
    return f"tensor<{''.join(f'{size}x' for size in type.shape)}{type.dtype}>"
