"""The contents of a running kernel's buffers, and which of their elements are undefined."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from localneuron.errors import DeviceError, Source
from localneuron.kernels.formats import ITEMSIZES, STORAGE, cast
from localneuron.kernels.ir import HBM, Access, Affine, Buffer, Condition, dense_strides

# Unwritten bytes. As floats they are finite, like most of a real memory's leftovers, so a zero cancels them.
POISON = 0x42


UNSIGNED = {name: np.dtype(f"u{size}") for name, size in ITEMSIZES.items()}  # The type of the same width.
Refusal = Callable[..., Exception]  # Takes what `DeviceError` does.
_SIMULATED_IN_FP32 = frozenset({"bf16", "f8E4M3", "f8E5M2", "tf32"})


def simulator_index_error(text: str, **parts: Any) -> IndexError:
    """Return a plain IndexError, as the SDK's simulator does. Its tests compare class and text."""
    refusal, error = DeviceError(text, **parts), IndexError(text)
    error.add_note(str(refusal).removeprefix(f"{text}\n"))
    return error


@dataclass(slots=True)
class _Contents:
    data: np.ndarray  # Bytes.
    undefined: np.ndarray | None  # For each element. None once all are defined.
    is_borrowed: bool = False
    is_wide: bool = False  # A narrow float, held in fp32.
    writes: int = 0
    is_bytewise: bool = False  # Types of several sizes use it, so `undefined` has a flag for each byte.


def evaluate(form: Affine, shape: tuple[int, ...]) -> np.ndarray:
    """Return the values of an affine form, as an array that broadcasts to `shape`."""
    values = np.full((1,) * len(shape), form[0], np.int64)
    for axis, (size, step) in enumerate(zip(shape, form[1], strict=True)):
        if step:
            values = values + (np.arange(size) * step).reshape((-1,) + (1,) * (len(shape) - axis - 1))
    return values


def holds(condition: Condition, shape: tuple[int, ...]) -> np.ndarray:
    """Return a boolean array of where `condition` is true."""
    result = np.zeros(shape, bool)
    for forms in condition:
        row = np.ones(shape, bool)
        for form in forms:
            row &= evaluate(form, shape) >= 0
        result |= row
    return result


def is_whole(access: Access) -> bool:
    if len(access.shape) == 2 and access.strides == (access.shape[1], 1):
        nbytes = access.shape[0] * access.shape[1] * ITEMSIZES[access.dtype]
        return nbytes == access.buffer.nbytes and not access.gathers
    return (
        not access.offset
        and not access.gathers
        and access.size * ITEMSIZES[access.dtype] == access.buffer.nbytes
        and all(
            size == 1 or stride == dense
            for size, stride, dense in zip(
                access.shape, access.strides, dense_strides(access.shape), strict=True
            )
        )
    )


def strided(flat: np.ndarray, dtype: np.dtype, access: Access) -> np.ndarray:
    size = dtype.itemsize
    return np.ndarray(access.shape, dtype, flat, access.offset * size, [s * size for s in access.strides])


class Memory:
    """The contents of a kernel's buffers, which are freed with the buffers."""

    def __init__(self, keeps_fp32: bool, out_of_bounds: Refusal) -> None:
        """If `keeps_fp32`, on-chip tiles of bf16, FP8 and tf32 are not rounded, as in the SDK's simulator."""
        self._contents: weakref.WeakKeyDictionary[Buffer, _Contents] = weakref.WeakKeyDictionary()
        self._keeps_fp32, self._out_of_bounds = keeps_fp32, out_of_bounds

    def lend(self, buffer: Buffer, array: np.ndarray) -> None:
        """Use `array` as the buffer's contents. It is copied before the first write."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self._contents[buffer] = _Contents(data, None, is_borrowed=True)

    def release(self, buffer: Buffer) -> None:
        self._contents.pop(buffer, None)

    def _starts_wide(self, buffer: Buffer) -> bool:
        return self._keeps_fp32 and buffer.dtype in _SIMULATED_IN_FP32 and buffer.space != HBM

    def format_of(self, access: Access) -> str:
        """Return the type in which the access's elements are held."""
        if not self._keeps_fp32 or not self._starts_wide(access.buffer):
            return access.dtype
        contents = (
            self._contents.get(access.buffer) if access.dtype == access.buffer.dtype else self._of(access)
        )
        is_wide = contents is None or contents.is_wide
        return "f32" if is_wide else access.dtype

    def _of(self, access: Access, overwrites: bool = False) -> _Contents:
        buffer = access.buffer
        contents = self._contents.get(buffer)
        if contents is None:
            count = buffer.partitions * buffer.row
            is_wide = self._starts_wide(buffer)
            nbytes = count * (4 if is_wide else ITEMSIZES[buffer.dtype])
            if buffer.data is not None:
                contents = _Contents(np.frombuffer(buffer.data, np.uint8), None, is_borrowed=True)
            elif overwrites and is_whole(access):
                contents = _Contents(np.empty(nbytes, np.uint8), None)
            else:
                contents = _Contents(np.full(nbytes, POISON, np.uint8), np.ones(count, bool))
            contents.is_wide, self._contents[buffer] = is_wide, contents
        if contents.is_wide and access.dtype != buffer.dtype:  # A view as another type needs the real bits.
            narrow = cast(contents.data.view(np.float32), buffer.dtype)
            contents.data, contents.is_wide = narrow.view(np.uint8), False
        if not contents.is_bytewise and ITEMSIZES[access.dtype] != ITEMSIZES[buffer.dtype]:
            contents.is_bytewise = True
            if contents.undefined is not None:
                contents.undefined = contents.undefined.repeat(ITEMSIZES[buffer.dtype])
        return contents

    def bytes_of(self, access: Access) -> np.ndarray:
        """Return all the bytes of the access's buffer."""
        return self._of(access).data

    def resolved(self, access: Access) -> Access:
        """Fold an indirect index into the offset, if it is one number and in range."""
        if len(access.gathers) == 1 and (gather := access.gathers[0]).indices.size == 1:
            index = int(self.read(gather.indices).item())
            if gather.low <= index <= gather.high:
                return access._replace(offset=access.offset + index * gather.step, gathers=())
        return access

    def addresses(
        self, access: Access, keep: np.ndarray | None, skips: bool, source: Source | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return each element's index in the buffer, and `keep` without the elements that are skipped."""
        places = evaluate((access.offset, access.strides), access.shape)
        valid = np.ones((), bool)
        for gather in access.gathers:
            indices = self.read(gather.indices).astype(np.int64)
            places = places + indices * gather.step
            valid = valid & (indices >= gather.low) & (indices <= gather.high)
        places, valid = np.broadcast_to(places, access.shape), np.broadcast_to(valid, access.shape)
        bad = ~valid if keep is None else ~valid & keep
        if not bad.any():
            return places, keep
        if skips:
            return places, valid if keep is None else valid & keep
        size = access.buffer.nbytes // ITEMSIZES[access.dtype]
        raise self._out_of_bounds(
            f"index {places[bad][0]} is out of bounds for axis 0 with size {size}",
            cause="an index that the kernel read from a tile lies outside the tensor, counted here as flat",
            fix="Clamp the indices, or copy with nisa.dma_copy(..., oob_mode=nisa.oob_mode.skip).",
            source=source,
        )

    def read(self, access: Access, places: np.ndarray | None = None) -> np.ndarray:
        contents = self._of(access)
        dtype, data = STORAGE["f32" if contents.is_wide else access.dtype], contents.data
        return strided(data, dtype, access) if places is None else data.view(dtype).take(places, mode="clip")

    def undefined(self, access: Access, places: np.ndarray | None = None) -> np.ndarray | None:
        """Return which elements of the access are undefined, or None if none is."""
        contents = self._of(access)
        if (flags := contents.undefined) is None:
            return None
        dtype = UNSIGNED[access.dtype] if contents.is_bytewise else flags.dtype
        flags = (
            strided(flags, dtype, access) if places is None else flags.view(dtype).take(places, mode="clip")
        )
        return flags.astype(bool, copy=False) if flags.max(initial=0) else None

    def write(
        self,
        access: Access,
        values: np.ndarray,
        undefined: np.ndarray | None,
        places: np.ndarray | None = None,
        keep: np.ndarray | None = None,
    ) -> None:
        """Write `values`, which have the access's type and broadcast to its shape. `keep` needs `places`."""
        contents = self._of(access, overwrites=places is None)
        if contents.is_borrowed:
            contents.data, contents.is_borrowed = contents.data.copy(), False
        if undefined is not None and contents.undefined is None:
            buffer = access.buffer
            count = buffer.nbytes if contents.is_bytewise else buffer.partitions * buffer.row
            contents.undefined = np.zeros(count, bool)
        if contents.is_bytewise and contents.undefined is not None:
            ones = np.ones(ITEMSIZES[access.dtype], bool).view(UNSIGNED[access.dtype])
            undefined = ones * (False if undefined is None else undefined)
        for flat, new in ((contents.data, values), (contents.undefined, undefined)):
            if flat is None:
                continue
            new = np.zeros((), bool) if new is None else new
            if places is None:
                strided(flat, new.dtype, access)[...] = new
            elif keep is None:
                flat.view(new.dtype)[places] = new
            else:
                flat.view(new.dtype)[places[keep]] = np.broadcast_to(new, access.shape)[keep]
        contents.writes += 1
        # Looking after each power of two of writes costs little, and spares every later read its look.
        is_due = not contents.writes & (contents.writes - 1)
        if is_due and contents.undefined is not None and not contents.undefined.any():
            contents.undefined = None
