"""Keep weights in an unnamed file, so that each can leave memory once the host has a packed copy of it."""

import mmap
import os
import tempfile
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np

from localneuron.host import cpu
from localneuron.host.hoist import SMALL_BYTES
from localneuron.host.program import Weight


class Spill(ExitStack):
    """A temporary file that backs large weights. If the disk is full, a weight stays in memory."""

    def __init__(self, most_bytes: int) -> None:
        super().__init__()
        self._map: mmap.mmap | None = None
        self._end = 0
        if most_bytes > SMALL_BYTES and cpu.processor():
            with suppress(OSError):
                self._file = self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
                self._file.truncate(2 * most_bytes)  # With room to align each. What is unused takes no space.
                self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    def weight(self, array: np.ndarray) -> Weight:
        start, data = self._end, array.reshape(-1).view(np.uint8).data
        if self._map is None or array.nbytes <= SMALL_BYTES:
            return Weight(array, object())
        try:
            while data:
                data = data[os.pwrite(self._file.fileno(), data, start + array.nbytes - len(data)) :]
        except OSError:
            return Weight(array, object())
        self._end += array.nbytes + -array.nbytes % mmap.PAGESIZE
        mapped = (
            np.frombuffer(self._map, np.uint8, array.nbytes, start).view(array.dtype).reshape(array.shape)
        )
        return Weight(mapped, object(), partial(self._map.madvise, mmap.MADV_DONTNEED, start, array.nbytes))
