"""The categories of device memory, and the runtime's out-of-memory report and allocation log."""

import os
import struct
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

from localneuron import differences, settings
from localneuron.errors import HostError
from localneuron.files import atomic_write
from localneuron.runtime_log import log
from localneuron.status import NrtError, Status
from localneuron.targets import releases

differences.Harmless("The layout of the out-of-memory table and of the allocation log is ours.")


class Category(Enum):
    """What memory is used for.

    The values are the report's headings. The order is that of the published counters, so add at the end.
    """

    MODEL_CODE = "Model Code"
    CONSTANTS = "Model Constants"
    TENSORS = "Tensors"
    SCRATCHPAD = "Shared Scratchpad"
    RUNTIME = "Runtime"
    DMA_RINGS = "DMA Rings"
    COLLECTIVES = "Collectives"


class Row(NamedTuple):
    label: str
    sizes: Mapping[Category, int]


class Shortage(NamedTuple):
    """An allocation that did not fit."""

    owner: str
    device: int
    nc: int
    category: Category  # The first part of the booking that did not fit,
    size: int  # and that part's bytes.
    needed: int  # The bytes that the whole booking would add.
    free: int
    bank_bytes: int
    rows: Sequence[Row]
    csv_path: str | None


def format_bytes(size: int) -> str:
    for unit, scale in (("GB", 2**30), ("MB", 2**20), ("KB", 2**10)):
        if size >= scale:
            return f"{size / scale:.3f}{unit}"
    return f"{size}B"


def out_of_memory(shortage: Shortage) -> NrtError:
    """Log the device's report, and return the error to raise."""
    text = f"Failed to alloc DEVICE memory: {shortage.size}"
    place = f"ND {shortage.device}:NC {shortage.nc}"
    detail = (
        f"Failed to allocate {format_bytes(shortage.size)} "
        f"(alignment: none, usage: {shortage.category.value.lower()}) on {place}"
    )
    log("ERROR", "TDRV", "dmem_alloc_internal", text)
    if not releases.selected().has_oom_log_switch or settings.OOM_LOG.get():
        log_usage(detail, shortage.rows)
        if shortage.csv_path:
            log("ERROR", "TDRV", "dml_dump", f"Wrote nrt memory alloc debug info to {shortage.csv_path}")

    in_use = sorted(shortage.rows[0].sizes.items(), key=lambda item: -item[1])
    uses = ", ".join(f"{category.value.lower()} {format_bytes(size)}" for category, size in in_use if size)
    return NrtError(
        Status.RESOURCE,
        f"{text}\n{detail}",
        cause=f"{shortage.owner} needs a predicted {shortage.needed:,} bytes on {place}, where "
        f"{shortage.free:,} of {format_bytes(shortage.bank_bytes)} are free. In use: {uses}",
        fix="Drop models or tensors that are no longer needed, use a smaller batch or a 16-bit type, "
        "or spread the work over more cores.",
    )


def log_usage(heading: str, rows: Sequence[Row]) -> None:
    log("ERROR", "TDRV", "log_dev_mem", f"{heading}\nPredicted use of this memory:\n{_table(rows)}")


def _table(rows: Sequence[Row]) -> str:
    lines = [["", "TOTAL", *(category.value for category in Category)]]
    for label, sizes in rows:
        amounts = [sizes.get(category, 0) for category in Category]
        lines.append([label, *map(format_bytes, (sum(amounts), *amounts))])
    label_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        " | ".join([label.ljust(label_width), *map(str.rjust, cells, widths)]) for label, *cells in lines
    )


ACTIONS = ("alloc", "free", "failed")

_ENTRY = struct.Struct("<qQqBBBB")  # Time, bytes, model id, action, device, core in the device, category.
_NO_MODEL = -1


class AllocationLog:
    """A ring buffer of allocations, kept in an unnamed file so that a long run's memory does not grow."""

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
