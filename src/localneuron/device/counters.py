"""Each core's counters, in one mapped file. Only a core's owner writes its row, which outlives the owner."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from localneuron import system
from localneuron.device import state
from localneuron.device.core_table import CoreTable
from localneuron.errors import HostError
from localneuron.status import Status

FILE_NAME = "counters"
LATENCIES = 960  # A core keeps those of its last executions.

# A row holds doubles, since a count of flops would overflow an integer. Add slots only at the end of a range.
_MARK, COMPLETED, SECONDS, FLOPS, LOADS = range(5)
FAILURES = {status: 8 + index for index, status in enumerate(Status)}
TOTALS = 48  # The slots so far, which only grow.
PEAKS, CHANGES, ALL_MEMORY = 48, 64, 15  # Bytes, for each category of the ledger and then for them all.
_RING = 128  # Of latencies, each the device's and then the total.
_ROW = _RING + 2 * LATENCIES
_ROW_BYTES = 8 * _ROW
_VERSION = 7_165_002.0


class Cost(NamedTuple):
    """The predicted cost of one execution."""

    device_seconds: float
    total_seconds: float  # With the launch and the transfers.
    flops: float


class Meter:
    """Writes one core's counters.

    It needs no lock: the interpreter switches threads only after a call, or in a loop.
    """

    def __init__(self, memory: memoryview) -> None:
        self._row = memory.cast("d")
        if not _is_sound(self._row):
            memory[:] = bytes(_ROW_BYTES)
            self._row[_MARK] = _VERSION
        self._count, self._seconds, self._flops = int(self._row[COMPLETED]), *self._row[SECONDS : FLOPS + 1]

    def totals(self) -> list[float]:
        return list(self._row[:TOTALS])

    def executed(self, cost: Cost) -> None:
        # One store for each slot. `struct.pack_into` clears its target first, and readers would see that.
        row, place = self._row, _RING + 2 * (self._count % LATENCIES)
        row[place], row[place + 1], flops = cost
        row[SECONDS] = self._seconds = self._seconds + cost[0]
        row[FLOPS] = self._flops = self._flops + flops
        row[COMPLETED] = self._count = self._count + 1

    def executed_many(self, cost: Cost, count: int) -> None:
        """Count equal executions. Only as many as the ring of latencies holds are written one by one."""
        skipped = max(count - LATENCIES, 0)
        self._count += skipped
        self._seconds += skipped * cost.device_seconds
        self._flops += skipped * cost.flops
        for _ in range(count - skipped):
            self.executed(cost)

    def failed(self, status: Status) -> None:
        self._row[FAILURES[status]] += 1

    def loaded(self) -> None:
        self._row[LOADS] += 1

    def booked(self, category: int, change: int, now: int, in_all: int) -> None:
        row = self._row
        row[CHANGES + category] = row[CHANGES + ALL_MEMORY] = change
        if now > row[PEAKS + category]:
            row[PEAKS + category] = now
        if in_all > row[PEAKS + ALL_MEMORY]:
            row[PEAKS + ALL_MEMORY] = in_all


def _is_sound(row: Sequence[float]) -> bool:
    return row[_MARK] == _VERSION and all(0 <= value < 1e30 for value in row[:_RING])


def meters(table: CoreTable, cores: Sequence[int]) -> list[Meter]:
    """Return a meter for each physical core just taken. If the disk is full, they count in private memory."""
    size = table.instance_type.physical_cores * _ROW_BYTES
    memory = mmap.mmap(-1, size)
    with suppress(OSError, HostError), open(state.open_file(table.folder, FILE_NAME), "r+b") as file:
        system.extend(file.fileno(), size)
        memory = mmap.mmap(file.fileno(), size)
    return [Meter(memoryview(memory)[core * _ROW_BYTES :][:_ROW_BYTES]) for core in cores]


class Reading(NamedTuple):
    """A snapshot of one core's counters."""

    row: Sequence[float]

    def latencies(self, first: int, last: int) -> list[tuple[float, float]]:
        """Return the device and end-to-end seconds of executions number `first` to `last`."""
        kept = range(max(first, last - LATENCIES), last)
        pairs = (self.row[_RING + 2 * (n % LATENCIES) :][:2] for n in kept)
        return [(device, total) for device, total in pairs if 0 <= device <= total < 1e30]


def read(table: CoreTable, cores: range | None = None) -> list[Reading]:
    """Read the counters of these physical cores, or of all. A damaged or unwritten row reads as zeros."""
    cores = cores or range(table.instance_type.physical_cores)
    size = len(cores) * _ROW_BYTES
    with open(state.open_file(table.folder, FILE_NAME), "rb") as file:
        file.seek(cores.start * _ROW_BYTES)
        slots = memoryview(file.read(size).ljust(size, b"\0")).cast("d")
    rows = (slots[start : start + _ROW] for start in range(0, len(slots), _ROW))
    return [Reading(row if _is_sound(row) else [0.0] * _ROW) for row in rows]
