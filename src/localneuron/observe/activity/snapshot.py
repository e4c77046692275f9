"""The instance at one moment, as any process can read it. A monitor reports the difference of two."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from localneuron.device import core_table, counters, ledger
from localneuron.device.ledger import Category
from localneuron.observe.activity import records
from localneuron.observe.activity.records import Process


@dataclass(frozen=True)
class Snapshot:
    time: float  # Monotonic.
    processes: dict[str, Process]  # By key, with those that have ended lately.
    readings: list[counters.Reading]  # For each physical core, as is the next.
    memory: dict[int, dict[Category, int]]
    _reached: dict[tuple[str, int], Sequence[float]]

    @classmethod
    def take(cls, table: core_table.CoreTable, earlier: "Snapshot | None" = None) -> "Snapshot":
        # The counters first, or a process that starts in between would have its work counted twice.
        readings, now = counters.read(table), time.monotonic()
        ended = {key: p for key, p in earlier.processes.items() if not p.is_alive} if earlier else {}
        processes = records.read(table, ended)
        # A core's counters stood, when a process left it, where its next owner found them.
        latest = {core: reading.row[: counters.TOTALS] for core, reading in enumerate(readings)}
        reached = {}
        for process in reversed(processes):
            for core, found in process.found.items():
                physical = core * process.lnc_size
                reached[process.key, core], latest[physical] = latest[physical], found
        by_key = {process.key: process for process in processes}
        return cls(now, by_key, readings, ledger.published_usage(table), reached)

    def totals(self, process: Process, core: int) -> Sequence[float]:
        """Where the core's counters stood after the process's work so far."""
        found = process.found[core]
        return list(map(max, found, self._reached.get((process.key, core), found)))

    def has_worked(self, process: Process, since: "Snapshot") -> bool:
        return any(
            self._reached[process.key, core] != since._reached.get((process.key, core), found)
            for core, found in process.found.items()
        )

    def usage(self, process: Process, core: int) -> dict[Category, int]:
        """Predicted bytes on one of its logical cores."""
        physical = range(core * process.lnc_size, (core + 1) * process.lnc_size) if process.is_alive else ()
        return {c: sum(self.memory.get(each, {}).get(c, 0) for each in physical) for c in Category}
