"""The journal's files, through which processes report to `localneuron check`. They last for one run.

An entry is a line of JSON, written when it first happens. Its count is a slot in a mapped file, so a
million repeats add no byte, and a process that is killed loses nothing.
"""

import json
import mmap
import os
import secrets
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

Entry = dict[str, Any]

MOST_ENTRIES = 2**16  # In one process's journal.
_KEPT_FOR_VITAL = 2**12
LONGEST_TEXT = 2000  # Characters of a message.
_PLAN = "plan.json"


@dataclass(frozen=True)
class Plan:
    """What `check` asks of the processes that it watches."""

    instances: list[str]
    drift_limit: float | None = None  # None to leave the numerics alone.
    carries_on: bool = False  # Whether to continue past refused operators with stand-ins.
    release: str | None = None  # That of the check. The program may name another.

    def write(self, folder: Path) -> None:
        (folder / _PLAN).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> "Plan":
        return cls(**json.loads((folder / _PLAN).read_text()))


class JournalWriter:
    """Writes one process's entries. It is not thread-safe, so callers hold a lock."""

    def __init__(self, folder: Path, complete: Callable[[Entry], Entry] = dict) -> None:
        """Create the files in `folder`. Each entry passes through `complete` before it is written."""
        stem = folder / f"{os.getpid()}-{secrets.token_hex(4)}"
        with open(f"{stem}.counts", "x+b") as file:
            file.truncate(8 * MOST_ENTRIES)
            self._counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._path, self._complete = f"{stem}.jsonl", complete
        self._slots: dict[Hashable, int] = {}
        self.slot("dropped", lambda: {"kind": "dropped", "pid": os.getpid()})

    def slot(self, key: Hashable, describe: Callable[[], Entry], is_vital: bool = False) -> int:
        """Write an entry if new, and return its count's slot. The last slots are kept for vital ones."""
        if key not in self._slots:
            if len(self._slots) >= MOST_ENTRIES - (0 if is_vital else _KEPT_FOR_VITAL):
                return 0
            line = json.dumps(self._complete(describe()) | {"slot": len(self._slots)})
            self._slots[key] = len(self._slots)
            with open(self._path, "a") as file:
                file.write(f"{line}\n")
        return self._slots[key]

    def __contains__(self, key: Hashable) -> bool:
        return key in self._slots

    def add(self, key: Hashable, describe: Callable[[], Entry], amount: int = 1) -> None:
        self.add_at(self.slot(key, describe), amount)

    def add_at(self, slot: int, amount: int = 1) -> None:
        self._counts[slot] += amount

    def stamp(self, key: Hashable, kind: str, time_ns: int | None = None) -> int:
        """Store a time, by default the current one, as an entry's count, and return the entry's slot."""
        if slot := self.slot(key, lambda: {"kind": kind}, is_vital=True):
            self._counts[slot] = max(self._counts[slot], time.time_ns() if time_ns is None else time_ns)
        return slot

    def raise_to(self, key: Hashable, describe: Callable[[], Entry], value: int) -> None:
        if slot := self.slot(key, describe):
            self._counts[slot] = max(self._counts[slot], value)


def read(folder: Path) -> Iterator[list[Entry]]:
    """Yield each process's entries in order, with their `count`. A truncated last line is left out."""
    for path in sorted(folder.glob("*.jsonl")):
        counts = memoryview(path.with_suffix(".counts").read_bytes()).cast("q")
        entries = map(json.loads, path.read_text().split("\n")[:-1])
        yield [entry | {"count": counts[entry["slot"]]} for entry in entries]
