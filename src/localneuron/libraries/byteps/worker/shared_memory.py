"""Memory that a rank shares with its root. It has no name, so it ends with them however they end."""

import mmap
import os
from collections import defaultdict

import numpy as np

from localneuron.libraries.byteps.job import JobError

_SMALLEST_SLOT = 64


class SharedMemory:
    """A file in memory that grows. Only pages that have been written to take up room."""

    def __init__(self, path: str | None = None) -> None:
        """A new one, or another process's."""
        try:
            self._file = os.memfd_create("byteps") if path is None else os.open(path, os.O_RDWR)
        except OSError as error:
            raise JobError(
                f"A worker's ranks cannot share memory: {error}. Run them as one user, in one container"
            ) from None
        self.path = f"/proc/{os.getpid()}/fd/{self._file}"
        self._bytes = np.empty(0, np.uint8)
        self._end = 0
        self._free: dict[int, list[int]] = defaultdict(list)

    def allocate(self, nbytes: int) -> int:
        size = _slot_size(nbytes)
        if self._free[size]:
            return self._free[size].pop()
        offset, self._end = self._end, self._end + size
        if self._end > self._bytes.size:
            os.ftruncate(self._file, 2 * self._end)
            self._map()
        return offset

    def free(self, offset: int, nbytes: int) -> None:
        self._free[_slot_size(nbytes)].append(offset)

    def array(self, offset: int, dtype: np.dtype, length: int) -> np.ndarray:
        end = offset + length * dtype.itemsize
        if end > self._bytes.size:
            self._map()
        return self._bytes[offset:end].view(dtype)

    def close(self) -> None:
        self._bytes = np.empty(0, np.uint8)
        os.close(self._file)

    def _map(self) -> None:
        """Arrays of an earlier mapping keep it alive, and see the same bytes."""
        self._bytes = np.frombuffer(mmap.mmap(self._file, 0), np.uint8)


def _slot_size(nbytes: int) -> int:
    return max(_SMALLEST_SLOT, 1 << (nbytes - 1).bit_length())
