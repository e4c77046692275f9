"""The monitors' record of each process that takes cores, and snapshots of the whole instance.

The file outlives the process for a while, so that a monitor can still count its last executions.
"""

import json
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from localneuron.device import core_table, counters, ledger
from localneuron.device.core_table import CoreTable
from localneuron.device.cores import Core
from localneuron.device.counters import TOTALS
from localneuron.device.ledger import Category
from localneuron.errors import HostError
from localneuron.files import atomic_write
from localneuron.settings import observing

_FOLDER = "processes-1"
_TAG_LENGTH = 255
_KEPT = 256  # Beyond these, the oldest records of processes that have ended are deleted.
# Changes are appended. Replacing the file costs a line for each model, and on ext4 a wait for the disk.
_FEWEST_APPENDS = 256
_UNLOADED = "-"  # Before a copy of the line that no longer holds.


class LoadedModel(NamedTuple):
    id: int
    name: str
    uuid: str
    cores: Sequence[int]
    sizes: Mapping[str, int]  # Bytes on each core, by the name of the ledger's category.


class Process(NamedTuple):
    key: str  # In the order in which processes took their cores.
    pid: int
    tag: str
    lnc_size: int
    found: dict[int, list[float]]  # For each logical core, its totals when the process took it.
    models: list[LoadedModel]
    is_alive: bool


class Record:
    def __init__(self, cores: Sequence[Core]) -> None:
        self._claim, first = cores[0].claim, cores[0].physical[0]
        folder = Path(self._claim.table.folder, _FOLDER)
        self._path = folder / f"{time.time_ns():020}-{first}-{os.getpid()}"
        tag = (observing.PROCESS_TAG.get() or str(os.getpid()))[:_TAG_LENGTH]
        found = [(core.id, core.meter.totals()) for core in cores]
        self._head = json.dumps([os.getpid(), tag, len(cores[0].physical), found])
        self._models: dict[object, str] = {}
        self._changes: deque[tuple[object, str | None]] = deque()
        self._appends_left = 0
        self._lock = threading.Lock()
        with suppress(OSError, ValueError, IndexError):
            folder.mkdir(0o700, exist_ok=True)
            _prune(folder)
        self._write()

    def add(self, key: object, model: LoadedModel) -> None:
        self._change(key, json.dumps(model))

    def remove(self, key: object) -> None:
        self._change(key, None)

    def _change(self, key: object, line: str | None) -> None:
        # A finalizer can unload a model in the middle of anything, so whoever is writing takes that along.
        self._changes.append((key, line))
        while self._changes and self._lock.acquire(blocking=False):
            try:
                while self._changes:
                    key, line = self._changes.popleft()
                    if line:
                        self._models[key] = line
                        self._write(line)
                    elif key in self._models:
                        self._write(_UNLOADED + self._models.pop(key))
            finally:
                self._lock.release()

    def _write(self, change: str = "") -> None:
        appends, self._appends_left = self._appends_left, 0
        # A full disk costs the monitors their view, which is no reason to fail a load.
        with suppress(HostError, OSError):
            if self._claim.active and appends:
                with open(os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW), "wb") as file:
                    file.write(f"\n{change}".encode())
                self._appends_left = appends - 1
            elif self._claim.active:
                with atomic_write(self._path) as whole:
                    whole.write("\n".join([self._head, *self._models.values()]).encode())
                self._appends_left = max(_FEWEST_APPENDS, len(self._models))


def _names(folder: Path) -> list[str]:
    # A file that is being replaced can be listed twice.
    return sorted({name for name in os.listdir(folder) if name[0] != "."})


def _prune(folder: Path) -> None:
    names = _names(folder)
    latest = {name.split("-")[1]: name for name in names}  # Only these can be of live processes.
    for name in set(names[:-_KEPT]).difference(latest.values()):
        (folder / name).unlink(missing_ok=True)


def _loaded_lines(lines: Sequence[str]) -> list[str]:
    """Return the lines of the models that are still loaded."""
    if lines and not lines[-1].endswith("}]"):
        lines = lines[:-1]  # It is being appended.
    counts = Counter[str]()
    for line in lines:
        counts[line.removeprefix(_UNLOADED)] += -1 if line.startswith(_UNLOADED) else 1
    return list(counts.elements())


def _parse(key: str, text: str, table: CoreTable) -> Process:
    head, *lines = text.split("\n")
    (pid, tag, lnc_size, found), *rows = map(json.loads, [head, *_loaded_lines(lines)])
    totals = {int(core): [float(value) for value in values] for core, values in found}
    count = table.instance_type.physical_cores // lnc_size
    if not totals or any(core not in range(count) or len(row) != TOTALS for core, row in totals.items()):
        raise ValueError("not a record of this instance")
    # The kernel names a holder in another container 0.
    is_alive = table.holder(min(totals) * lnc_size) in (pid, 0)
    return Process(key, int(pid), str(tag), lnc_size, totals, [_model(*row) for row in rows], is_alive)


def _model(id: int, name: str, uuid: str, cores: list[int], sizes: dict[str, Any]) -> LoadedModel:
    amounts = {category: int(size) for category, size in sizes.items()}
    return LoadedModel(int(id), str(name), str(uuid), list(map(int, cores)), amounts)


def read(table: CoreTable, ended: Mapping[str, Process]) -> list[Process]:
    """Read the undamaged records, the oldest first. Those in `ended`, by key, are not read again."""
    folder, processes = Path(table.folder, _FOLDER), []
    taken: set[int] = set()
    with suppress(OSError):
        for name in reversed(_names(folder)):
            with suppress(OSError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError):
                process = ended.get(name) or _parse(name, (folder / name).read_text(), table)
                physical = {core * process.lnc_size for core in process.found}
                processes.append(process._replace(is_alive=process.is_alive and taken.isdisjoint(physical)))
                taken |= physical
    return processes[::-1]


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
        processes = read(table, ended)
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
        """Return the core's counters as they stood after the process's latest work."""
        found = process.found[core]
        return list(map(max, found, self._reached.get((process.key, core), found)))

    def has_worked(self, process: Process, since: "Snapshot") -> bool:
        return any(
            self._reached[process.key, core] != since._reached.get((process.key, core), found)
            for core, found in process.found.items()
        )

    def usage(self, process: Process, core: int) -> dict[Category, int]:
        """Return the process's predicted bytes on one logical core, by category."""
        physical = range(core * process.lnc_size, (core + 1) * process.lnc_size) if process.is_alive else ()
        return {c: sum(self.memory.get(each, {}).get(c, 0) for each in physical) for c in Category}
