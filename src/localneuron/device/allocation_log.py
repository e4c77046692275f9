"""The latest allocations and frees of device memory, for the CSV that follows a failed allocation."""

import os
import struct
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress

from localneuron.errors import HostError
from localneuron.files import atomic_write

ACTIONS = ("alloc", "free", "failed")

_ENTRY = struct.Struct("<qQqBBBB")  # Time, bytes, model id, action, device, core in the device, category.
_NO_MODEL = -1


class AllocationLog:
    """A ring of entries. It lies in a nameless file, so that a long run's memory does not grow with it."""

    def __init__(self, capacity: int, categories: Sequence[str]) -> None:
        self._capacity, self._categories = capacity, categories
        self._written = 0
        self._csv_path: str | None = None
        self._ring: int | None = None  # A file descriptor.
        if capacity:
            with suppress(OSError):  # The log is an aid, and never a reason to fail a load.
                self._ring, path = tempfile.mkstemp()
                os.unlink(path)

    def add(self, action: str, device: int, nc: int, category: int, size: int, model_id: int | None) -> None:
        if self._ring is None:
            return
        model = _NO_MODEL if model_id is None else model_id
        entry = _ENTRY.pack(
            time.time_ns(), min(size, 2**64 - 1), model, ACTIONS.index(action), device, nc, category
        )
        with suppress(OSError):
            os.pwrite(self._ring, entry, self._written % self._capacity * _ENTRY.size)
            self._written += 1

    def write_csv(self, device: int) -> str | None:
        """Write the entries, oldest first, and return the path. A later failure rewrites the same file."""
        if self._ring is None:
            return None
        try:
            if self._csv_path is None:
                fd, self._csv_path = tempfile.mkstemp(".csv", f"nrt_mem_log_device_{device}_")
                os.close(fd)
            ring = os.pread(self._ring, min(self._written, self._capacity) * _ENTRY.size, 0)
            oldest = self._written % self._capacity * _ENTRY.size
            with atomic_write(self._csv_path) as file:
                file.write(b"time_ns,action,device,nc,category,bytes,model_id\n")
                file.writelines(map(self._row, _ENTRY.iter_unpack(ring[oldest:] + ring[:oldest])))
        except (OSError, HostError, struct.error):
            return None
        return self._csv_path

    def close(self) -> None:
        if self._ring is not None:
            os.close(self._ring)
            self._ring = None

    def _row(self, entry: tuple[int, ...]) -> bytes:
        time_ns, size, model, action, device, nc, category = entry
        model_id = "" if model == _NO_MODEL else model
        cells = (time_ns, ACTIONS[action], device, nc, self._categories[category], size, model_id)
        return ",".join(map(str, cells)).encode() + b"\n"
