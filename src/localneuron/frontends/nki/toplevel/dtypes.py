"""The data types, which are strings, and the memory regions."""

from enum import Enum
from typing import Any

import ml_dtypes
import numpy as np

from localneuron.kernels.errors import KernelTypeError
from localneuron.kernels.formats import ITEMSIZES, STORAGE

DType = str
# The name of each type in the instruction list.
FORMATS = {
    (bool_ := "bool"): "i1",
    (int8 := "int8"): "i8",
    (int16 := "int16"): "i16",
    (int32 := "int32"): "i32",
    (int64 := "int64"): "i64",
    (uint8 := "uint8"): "ui8",
    (uint16 := "uint16"): "ui16",
    (uint32 := "uint32"): "ui32",
    (float16 := "float16"): "f16",
    (bfloat16 := "bfloat16"): "bf16",
    (tfloat32 := "tfloat32"): "tf32",
    (float32 := "float32"): "f32",
    (float8_e4m3 := "float8_e4m3"): "f8E4M3",
    (float8_e4m3fn := "float8_e4m3fn"): "f8E4M3FN",
    (float8_e5m2 := "float8_e5m2"): "f8E5M2",
    (float8_e8m0fnu := "float8_e8m0fnu"): "f8E8M0",
    (float8_e4m3fn_x4 := "float8_e4m3fn_x4"): "f8E4M3FNx4",
    (float8_e5m2_x4 := "float8_e5m2_x4"): "f8E5M2x4",
    (float4_e2m1fn_x4 := "float4_e2m1fn_x4"): "f4E2M1FNx4",
}
NAMES = {format: name for name, format in FORMATS.items()}
SIZES = {name: ITEMSIZES[format] for name, format in FORMATS.items()}
ON_HOST = STORAGE | {"f8E8M0": np.dtype(ml_dtypes.float8_e8m0fnu)}

INTEGERS = frozenset("i1 i8 i16 i32 ui8 ui16 ui32".split())
FP8 = frozenset({"f8E4M3", "f8E4M3FN", "f8E5M2"})
FLOATS = FP8 | {"f16", "bf16", "tf32", "f32"}
PACKED = frozenset({"f8E4M3FNx4", "f8E5M2x4", "f4E2M1FNx4"})


def name_of(dtype: Any) -> str:
    """Return the NKI type for one of its own, NumPy's, PyTorch's or JAX's."""
    if type(dtype) is str and dtype in FORMATS:
        return dtype
    if isinstance(dtype, np.dtype) and dtype.names:  # NumPy has no packed types, so a field names one.
        name = dtype.names[0]
    else:
        name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if name not in FORMATS:
        raise KernelTypeError(
            f"Unsupported data type: {dtype!r}",
            cause=f"a kernel's tensors hold {', '.join(FORMATS)}",
            fix="Name a type of nki.language, or convert the argument before the call.",
        )
    return name


class MemoryRegion(Enum):
    sbuf = "sbuf"
    psum = "psum"
    private_hbm = "private_hbm"
    shared_hbm = "shared_hbm"


sbuf, psum, private_hbm, shared_hbm = MemoryRegion
hbm = private_hbm


class _InputRegion:
    """Where a kernel's inputs lie. It is shared HBM, but AWS's kernels also compare it with `nl.hbm`."""

    name = value = shared_hbm.name

    def __eq__(self, other: object) -> bool:
        return is_hbm(other)

    def __hash__(self) -> int:
        return hash(shared_hbm)

    def __repr__(self) -> str:
        return str(shared_hbm)


INPUT: Any = _InputRegion()


def is_shared(buffer: Any) -> bool:
    return buffer is shared_hbm or buffer is INPUT


def is_sbuf(buffer: Any) -> bool:
    return buffer is sbuf


def is_psum(buffer: Any) -> bool:
    return buffer is psum


def is_hbm(buffer: Any) -> bool:
    return buffer is private_hbm or is_shared(buffer)


def is_on_chip(buffer: Any) -> bool:
    return buffer is sbuf or buffer is psum
