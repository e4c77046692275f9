"""A system profile: the files in which one process notes its calls to the runtime, as it makes them.

An event is a fixed record in a mapped file, so a process that is killed loses nothing. Whatever repeats
between events is a line of JSON in a second file, which the record names by number.
"""

import itertools
import json
import mmap
import os
import struct
import threading
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from localneuron import system
from localneuron.observe.profiles.ntff import damaged
from localneuron.settings.observing import EVENT_ALIASES
from localneuron.stored import MALFORMED, amount, count

FORMAT_VERSION = 1
EVENTS, SUBJECTS, CPU, MEMORY = "ntrace.pb", "trace_info.pb", "cpu_util.pb", "host_mem.pb"
NO_CORE = -1
# The software events, the hardware events, and last the framework's, whose name is the user's.
TYPES = (
    *("nrt_execute", "nrt_load", "nrt_unload", "nrt_tensor_write", "nrt_tensor_read", "cc_exec"),
    *("nc_exec_running", "cc_running", "numerical_err"),
    "framework",
)
HARDWARE = frozenset(TYPES[6:9])

_RECORD = struct.Struct("<IiqqqQ")  # Subject, core, start, duration, thread, size.
_IN_CHUNK = 8192
_CHUNK_BYTES = _IN_CHUNK * _RECORD.size
_MOST_SUBJECTS = 2**16


class Event(NamedTuple):
    type: str
    name: str
    timestamp: int  # Nanoseconds since 1970.
    duration: int  # The host's for software and the framework, and predicted for hardware.
    core: int
    thread: int
    size: int
    details: Mapping[str, Any]


class Trace(NamedTuple):
    folder: Path
    instance_id: str
    pid: int
    rank: int | None
    events: list[Event]
    is_full: bool
    cpu: list[tuple[int, list[float]]]  # A time, and the percentage for each CPU.
    memory: list[tuple[int, int, float]]  # A time, bytes and a percentage.
    has_wrapped: bool = False  # A core's later events may have replaced its first.


def types_named(words: Sequence[str]) -> list[str]:
    """List the event types that a filter such as `hardware,^cc_running` keeps."""
    groups = {"hardware": HARDWARE, "software": set(TYPES) - HARDWARE}
    chosen = set() if any(word[0] != "^" for word in words) else set(TYPES)
    for word in sorted(words, key=lambda word: word[0] == "^"):
        name = EVENT_ALIASES.get(word.lstrip("^"), word.lstrip("^"))
        (chosen.difference_update if word[0] == "^" else chosen.update)(groups.get(name, {name}))
    return [type for type in TYPES if type in chosen]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.id = threading.get_native_id()


class Writer:
    def __init__(self, folder: Path, most_events: int, per_core: int | None = None, **about: Any) -> None:
        """Keep the first `most_events` of the process or, with `per_core`, so many of each core's last."""
        self._folder, self._most, self._per_core = folder, 2**62 if per_core else most_events, per_core
        self._rings: dict[int, deque[int]] = {}  # The places of each core's events, oldest first.
        about |= {"per_core": per_core} if per_core else {}
        self._chunks: list[mmap.mmap] = []
        self._places = itertools.count()
        self._lock, self._thread = threading.RLock(), _Thread()
        self._subjects: dict[Hashable, int] = {}
        for name in (EVENTS, SUBJECTS, CPU, MEMORY):
            (folder / name).unlink(missing_ok=True)  # An earlier writer may still have it mapped.
            (folder / name).touch()
        self.append(SUBJECTS, {"format": FORMAT_VERSION, "pid": os.getpid(), "most": self._most, **about})

    def append(self, name: str, entry: Any) -> None:
        with open(self._folder / name, "a") as file:
            file.write(f"{json.dumps(entry)}\n")

    def subject(self, key: Hashable, type: str, name: str = "", **details: Any) -> int:
        """Register a kind of event, and return its number. Past the limit that is 0, which readers skip."""
        with self._lock:
            if key not in self._subjects and len(self._subjects) < _MOST_SUBJECTS:
                self.append(SUBJECTS, [type, name or type, details])
                self._subjects[key] = len(self._subjects) + 1
            return self._subjects.get(key, 0)

    def add(self, subject: int, core: int, start: int, duration: int, size: int = 0) -> None:
        if (place := self._in_ring(core) if self._per_core else next(self._places)) < self._most:
            chunk, row = divmod(place, _IN_CHUNK)
            if chunk >= len(self._chunks):
                self._grow(chunk)
            _RECORD.pack_into(
                self._chunks[chunk], row * _RECORD.size, subject, core, start, duration, self._thread.id, size
            )

    def _in_ring(self, core: int) -> int:
        with self._lock:
            ring = self._rings.setdefault(core, deque())
            ring.append(ring.popleft() if len(ring) == self._per_core else next(self._places))
            return ring[-1]

    def _grow(self, chunk: int) -> None:
        with self._lock, open(self._folder / EVENTS, "r+b") as file:
            while chunk >= len(self._chunks):
                offset = len(self._chunks) * _CHUNK_BYTES
                system.extend(file.fileno(), offset + _CHUNK_BYTES)
                self._chunks.append(mmap.mmap(file.fileno(), _CHUNK_BYTES, offset=offset))


def _entries(path: Path) -> list[Any]:
    """Read JSON lines, leaving out a last line that a crash truncated."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def _on_the_device(executions: list[Event]) -> Iterator[Event]:
    """Yield each execution's predicted span on its core, which starts after the previous one ends."""
    free: dict[int, int] = {}
    for event in executions:
        start = max(event.timestamp, free.get(event.core, 0))
        free[event.core] = start + count(event.details["predicted_ns"])
        spans = {"nc_exec_running": "predicted_ns", "cc_running": "predicted_collectives_ns"}
        for type, key in spans.items():
            if duration := count(event.details[key]):
                yield Event(type, type, free[event.core] - duration, duration, *event[4:])


def read(folder: Path) -> Trace:
    try:
        about, *subjects = _entries(folder / SUBJECTS)
        if about["format"] != FORMAT_VERSION:
            raise ValueError(f"it has format {about['format']!r}, and this version reads {FORMAT_VERSION}")
        subjects = [(TYPES[TYPES.index(type)], str(name), dict(details)) for type, name, details in subjects]
        if not all(isinstance(x, int | str) for *_, details in subjects for x in details.values()):
            raise ValueError("a detail is neither a number nor text")
        data = (folder / EVENTS).read_bytes()
        events = [
            Event(type, name, start, duration, core, thread, size, details)
            for subject, core, start, duration, thread, size in _RECORD.iter_unpack(data)
            if subject
            for type, name, details in [subjects[subject - 1]]
        ]
        if any(event.timestamp < 0 or event.duration < 0 for event in events):
            raise ValueError("an event has a negative time")
        is_full = len(events) >= about["most"]
        has_wrapped = about.get("per_core") in Counter(event.core for event in events).values()
        events.sort(key=lambda event: event.timestamp)
        events += _on_the_device([event for event in events if event.type == "nrt_execute"])
        return Trace(
            folder,
            str(about["instance_id"]),
            count(about["pid"]),
            None if about["rank"] is None else count(about["rank"]),
            [event for event in events if event.type in about["types"]],
            is_full,
            [(count(time), list(map(amount, shares))) for time, shares in _entries(folder / CPU)],
            [(count(time), count(used), amount(share)) for time, used, share in _entries(folder / MEMORY)],
            has_wrapped,
        )
    except OSError as error:
        raise damaged(folder, f"{error.filename}: {error.strerror}") from None
    except (struct.error, *MALFORMED) as error:
        raise damaged(folder, f"its system profile is damaged, or the real SDK's: {error!s:.200}") from None
