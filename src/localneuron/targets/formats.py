"""The chips' number formats: those that the compiler casts fp32 to, the narrow floats, and MX.

MX is OCP's microscaling: a group of 32 narrow floats shares one power-of-two scale. Every function here takes
and returns NumPy arrays, and rounds once, to the nearest value and ties to even.
"""

from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

MX_GROUP = 32  # Values that share a scale.
MX_PACK = 4  # Values in one element of an `_x4` type. On chip, a group is this many neighbours...
MX_GROUP_PARTITIONS = MX_GROUP // MX_PACK  # ...in each of this many partitions.
SCALE_BIAS = 127  # A scale's byte, of type `float8_e8m0fnu`, is its exponent plus this.
NAN_SCALE = 255
_QUADRANT = 32  # Partitions. A scale lies in the same quadrant as its group.


@dataclass(frozen=True)
class Format:
    exponent_bits: int
    mantissa_bits: int
    storage: str  # The StableHLO element type that holds it.
    overflows_to_nan: bool = False

    @property
    def largest(self) -> float:
        return (2 - 2.0**-self.mantissa_bits) * 2.0 ** (2 ** (self.exponent_bits - 1) - 1)


# By their names in `--auto-cast-type`. Neuron's e4m3 ends at 240, where PyTorch's reaches 448.
CAST_FORMATS = {
    "bf16": Format(8, 7, "bf16"),
    "fp16": Format(5, 10, "f16"),
    "tf32": Format(8, 10, "f32"),
    "fp8_e4m3": Format(4, 3, "f8E4M3", overflows_to_nan=True),
}


@dataclass(frozen=True)
class NarrowFloat:
    """A float of 8 bits or fewer."""

    name: str  # In ml_dtypes and in NKI.

    @cached_property
    def dtype(self) -> np.dtype:
        return np.dtype(getattr(ml_dtypes, self.name))

    @cached_property
    def bits(self) -> int:
        return int(ml_dtypes.finfo(self.dtype).bits)

    @cached_property
    def largest(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).max)

    @cached_property
    def largest_exponent(self) -> int:
        return int(np.log2(self.largest))

    @cached_property
    def _values(self) -> np.ndarray:
        return np.arange(2**self.bits, dtype=np.uint8).view(self.dtype).astype(np.float32)

    def round(self, values: ArrayLike, *, saturate: bool = False) -> np.ndarray:
        """Convert to this type.

        A value beyond its range becomes an infinity, or NaN in a type without one. With `saturate`, and in a
        type that has neither, it becomes the largest value.
        """
        array = np.asarray(values)
        with np.errstate(all="ignore"):
            if np.can_cast(array.dtype, np.float32):
                array = array.astype(np.float32, copy=False)
            else:  # ml_dtypes converts through float32, which would round twice.
                array, info = array.astype(np.float64), ml_dtypes.finfo(self.dtype)
                step = np.maximum(np.frexp(array)[1] - 1, info.minexp) - info.nmant
                array = np.ldexp(np.rint(np.ldexp(array, -step)), step)
            if saturate:
                array = np.clip(array, -self.largest, self.largest)
            return np.asarray(array).astype(self.dtype)

    def widen(self, values: np.ndarray) -> np.ndarray:
        """Convert values of this type, or their bytes, to float32."""
        return np.asarray(self._values.take(values.view(np.uint8)))

    def pack(self, values: np.ndarray) -> np.ndarray:
        """Pack each four values of the last axis into a uint32, or a uint16 for FP4, the first one lowest."""
        if values.shape[-1] % MX_PACK:
            raise ValueError(f"Values are packed in fours, and the last axis has {values.shape[-1]}.")
        codes = np.ascontiguousarray(values if values.dtype == self.dtype else self.round(values))
        codes = codes.view(np.uint8)
        if self.bits == 4:
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        return codes.view(f"<u{MX_PACK * self.bits // 8}")

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        """Undo `pack`: return values of this type, with a last axis four times as long."""
        codes = np.ascontiguousarray(packed).view(np.uint8)
        if self.bits == 4:
            codes = np.stack([codes & 0xF, codes >> 4], -1).reshape(*codes.shape[:-1], 2 * codes.shape[-1])
        return codes.view(self.dtype)


NARROW_FLOATS = {
    name: NarrowFloat(name)
    for name in ("float8_e3m4", "float8_e4m3", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn")
}
# The elements of the MX formats, by the names of their packed types.
MX_FORMATS = {f"{name}_x4": NARROW_FLOATS[name] for name in ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn")}


def scale_values(scales: np.ndarray) -> np.ndarray:
    """Convert scales, as `float8_e8m0fnu` or as its bytes, to float32."""
    return scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)


def _quantize_groups(
    groups: np.ndarray, element: NarrowFloat, axes: tuple[int, ...], ocp: bool
) -> tuple[np.ndarray, np.ndarray]:
    groups = groups.astype(np.float32, copy=False)
    magnitudes = (groups.view(np.int32) & 0x7FFFFFFF).max(axes, keepdims=True)
    scales = np.maximum((magnitudes >> 23) - element.largest_exponent + (not ocp), 0)
    with np.errstate(invalid="ignore"):
        values = element.round(np.ldexp(groups, SCALE_BIAS - scales), saturate=True)
    if element.bits == 4:  # It has no NaN of its own.
        scales[np.isnan(magnitudes.view(np.float32))] = NAN_SCALE
    return values, scales.astype(np.uint8).squeeze(axes)


def quantize_mx(
    values: np.ndarray, element: NarrowFloat, axis: int = -1, *, ocp: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Quantize each 32 neighbours along `axis`. Return the elements, unpacked, and the scales' bytes.

    The chip's scale is 2 ** (floor(log2(max |v|)) - (Emax - 1)), so that no value saturates. With `ocp` it is
    half of that, as in the standard's sample algorithm, which host libraries follow.
    """
    axis %= values.ndim
    count, rest = divmod(values.shape[axis], MX_GROUP)
    if rest:
        raise ValueError(f"An MX group has {MX_GROUP} values, and axis {axis} has {values.shape[axis]}.")
    groups = values.reshape(*values.shape[:axis], count, MX_GROUP, *values.shape[axis + 1 :])
    elements, scales = _quantize_groups(groups, element, (axis + 1,), ocp)
    return elements.reshape(values.shape), scales


def dequantize_mx(elements: np.ndarray, scales: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the float32 values of unpacked elements, of which each 32 along `axis` share a scale."""
    with np.errstate(over="ignore"):
        wide = NARROW_FLOATS[elements.dtype.name].widen(elements)
        return wide * scale_values(scales).repeat(MX_GROUP, axis)


def quantize_mx_tile(
    tile: np.ndarray, element: NarrowFloat, *, ocp: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Quantize a tile [..., P, F] as the vector engine does, in groups of 8 partitions by 4 neighbours.

    Return the packed elements [..., P, F/4] and the scales' bytes [..., P/8, F/4].
    """
    *batch, partitions, free = tile.shape
    if partitions % MX_GROUP_PARTITIONS or free % MX_PACK:
        raise ValueError(f"An MX group is 8 partitions by 4 values, and the tile is {partitions} by {free}.")
    shape = (*batch, partitions // MX_GROUP_PARTITIONS, MX_GROUP_PARTITIONS, free // MX_PACK, MX_PACK)
    elements, scales = _quantize_groups(tile.reshape(shape), element, (-3, -1), ocp)
    return element.pack(elements.reshape(tile.shape)), scales


def dequantize_mx_tile(packed: np.ndarray, scales: np.ndarray, element: NarrowFloat) -> np.ndarray:
    """Return the float32 values [..., P, F] of packed elements [..., P, F/4] and scales [..., P/8, F/4]."""
    factors = scale_values(scales).repeat(MX_PACK, -1).repeat(MX_GROUP_PARTITIONS, -2)
    with np.errstate(over="ignore"):
        return element.widen(element.unpack(packed)) * factors


def scale_partitions(partitions: int) -> np.ndarray:
    """Return the partitions of SBUF that hold a tile's scales: the first four of each quadrant."""
    quadrant, row = np.divmod(np.arange(partitions // MX_GROUP_PARTITIONS), _QUADRANT // MX_GROUP_PARTITIONS)
    return quadrant * _QUADRANT + row
