"""A `.params` file: the list of named arrays that `mx.nd.save` writes."""

import math
import mmap
import os
import struct
from collections.abc import Mapping

import numpy as np

from localneuron.errors import NotBuiltError
from localneuron.files import atomic_write
from localneuron.frontends.mxnet.symbol import invalid
from localneuron.graph.types import NUMPY_TYPES

MAX_RANK = 32
MAX_ARRAYS = 2**20

_LIST = 0x112
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA  # Before these, an array began with its rank.
_CPU = 1
_TYPES = {
    flag: NUMPY_TYPES[name]
    for flag, name in [*enumerate("f32 f64 f16 ui8 i32 i8 i64 i1".split()), (12, "bf16")]
}
_FLAGS = {dtype: flag for flag, dtype in _TYPES.items()}


class _Reader:
    """Sizes are checked against the bytes that are left, and arrays are views of the file."""

    def __init__(self, data: memoryview, name: str) -> None:
        self._data, self._at, self.name = data, 0, name

    def damaged(self, why: str) -> Exception:
        return invalid(f"parameter file: {self.name}", f"{why} (at byte {self._at:,} of {len(self._data):,})")

    def take(self, count: int, what: str) -> memoryview:
        if count > len(self._data) - self._at:
            raise self.damaged(f"it is cut short: {what} needs {count:,} bytes")
        self._at += count
        return self._data[self._at - count : self._at]

    def numbers(self, layout: str, what: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}"), what))

    def array(self, what: str) -> np.ndarray | None:
        """None for an array that was never initialised."""
        [version] = self.numbers("I", what)
        if version in (_V2, _V3) and (storage := self.numbers("i", what)[0]):
            if storage not in (1, 2):
                raise self.damaged(f"{what} has the unknown storage type {storage}")
            cause, fix = f"{what} of {self.name} is sparse", "Save it with tostype('default')."
            raise NotBuiltError("Sparse MXNet arrays are not read", cause=cause, fix=fix)
        is_marked = version in (_V1, _V2, _V3)
        rank = self.numbers("i", what)[0] if is_marked else version
        if rank == (-1 if version == _V3 else 0):
            return None
        if not 0 <= rank <= MAX_RANK:
            raise self.damaged(f"{what} has {rank} dimensions, and the limit is {MAX_RANK}")
        shape = self.numbers(f"{rank}{'q' if is_marked else 'I'}", what)
        _, _, flag = self.numbers("3i", what)
        if flag not in _TYPES or min(shape, default=1) < 1:
            raise self.damaged(f"{what} has the shape {list(shape)} and the type number {flag}")
        data = self.take(math.prod(shape) * _TYPES[flag].itemsize, what)
        return np.frombuffer(data, _TYPES[flag]).reshape(shape)


def parse(data: memoryview, name: str) -> dict[str, np.ndarray]:
    reader = _Reader(data, name)
    magic, _, count = reader.numbers("3Q", "the header")
    if magic != _LIST:
        raise reader.damaged("it does not begin as a list of arrays does")
    if count > MAX_ARRAYS:
        raise reader.damaged(f"it claims {count:,} arrays, and the limit is {MAX_ARRAYS:,}")
    arrays = [reader.array(f"array {index}") for index in range(count)]
    if (named := reader.numbers("Q", "the number of names")[0]) != count:
        raise reader.damaged(f"it has {count} arrays and {named:,} names")
    found = {}
    for array in arrays:
        try:
            key = str(reader.take(reader.numbers("Q", "a name")[0], "a name"), "utf-8")
        except UnicodeDecodeError:
            raise reader.damaged("a name is not UTF-8") from None
        if key in found:
            raise reader.damaged(f"two arrays are called {key[:80]!r}")
        found[key] = array
    return {key: array for key, array in found.items() if array is not None}


def load(path: str | os.PathLike[str]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The arguments and the auxiliary states, by name. The arrays are mapped, and read-only."""
    name = os.fspath(path)
    try:
        if not os.path.isfile(name):
            raise invalid(f"parameter file: {name}", "there is no such file", "Check its name and epoch.")
        with open(name, "rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.path.getsize(name) else b""
    except OSError as error:
        raise invalid(f"parameter file: {name}", str(error.strerror), "Check its permissions.") from None
    arrays = parse(memoryview(data), name)
    return (
        {key.removeprefix("arg:"): array for key, array in arrays.items() if not key.startswith("aux:")},
        {key.removeprefix("aux:"): array for key, array in arrays.items() if key.startswith("aux:")},
    )


def save(path: str | os.PathLike[str], args: Mapping[str, np.ndarray], aux: Mapping[str, np.ndarray]) -> None:
    arrays = {f"arg:{key}": x for key, x in args.items()} | {f"aux:{key}": x for key, x in aux.items()}
    if odd := [key for key, array in arrays.items() if array.dtype not in _FLAGS]:
        raise TypeError(f"MXNet cannot store {odd[0]}, which is {arrays[odd[0]].dtype}")
    with atomic_write(path) as file:
        file.write(struct.pack("<3Q", _LIST, 0, len(arrays)))
        for array in map(np.ascontiguousarray, arrays.values()):
            head = _V2, 0, array.ndim, *array.shape, _CPU, 0, _FLAGS[array.dtype]
            file.write(struct.pack(f"<Iii{array.ndim}q3i", *head))
            file.write(array.reshape(-1).view(np.uint8).data)
        file.write(struct.pack("<Q", len(arrays)))
        for key in map(str.encode, arrays):
            file.write(struct.pack("<Q", len(key)) + key)
