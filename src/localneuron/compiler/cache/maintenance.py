"""List, evict and remove a cache's entries. Nothing here touches a file that localneuron did not write."""

import re
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum

from localneuron import differences
from localneuron.compiler.cache.entry import (
    DONE,
    FILES,
    LOCK,
    LOG,
    MANIFEST,
    NEFF,
    Entry,
    open_store,
    release_folder,
)
from localneuron.compiler.cache.log import cache_log
from localneuron.compiler.cache.store import FileInfo

_SECONDS_PER_DAY = 86400
_ENTRIES_PER_EVICTION = 16  # An index of N entries is reused for N / 16 evictions.
_OURS = re.compile(
    r"(neuronxcc-[\d.]+\+localneuron)/(MODULE_[^/]+\+[0-9a-f]{8})/"
    rf"((?:{'|'.join(map(re.escape, FILES))})(?:\.[0-9a-f]{{8}}\.partial)?)"
)

differences.Harmless(
    "`neuron_parallel_compile --command clean` removes localneuron's entries alone, not the whole folder.",
    "manual",
)


class State(StrEnum):
    TODO = "todo"
    LOCKED = "locked"
    DONE = "done"
    FAILED = "failed"


def entries(
    location: str, prefix: str = "neuronxcc-", may_lag: bool = False
) -> dict[Entry, dict[str, FileInfo]]:
    """Map each of localneuron's entries whose name starts with `prefix` to its files."""
    found: dict[Entry, dict[str, FileInfo]] = defaultdict(dict)
    for name, stored in sorted(open_store(location).files(prefix, may_lag).items()):
        if match := _OURS.fullmatch(name):
            found[Entry(location, match[2], match[1])][match[3]] = stored
    return found


def _state(entry: Entry, files: Collection[str]) -> State | None:
    if DONE in files:
        return State.DONE
    if LOCK in files and entry.store.is_locked(entry.name(LOCK)):
        return State.LOCKED
    if LOG in files:
        return State.FAILED
    return State.TODO if MANIFEST in files else None


def scan(location: str) -> dict[State, list[Entry]]:
    """Group the entries of this compiler version by their state."""
    states: dict[State, list[Entry]] = {state: [] for state in State}
    for entry, files in entries(location, f"{release_folder()}/").items():
        if state := _state(entry, files):
            states[state].append(entry)
    return states


def _remove(entry: Entry, files: Iterable[str]) -> None:
    for file in sorted(files, key=lambda file: FILES.index(file) if file in FILES else len(FILES)):
        entry.store.remove(entry.name(file))


def clean(location: str) -> None:
    for entry, files in entries(location).items():
        _remove(entry, files)


def clear_locks(location: str) -> None:
    for entry, files in entries(location).items():
        _remove(entry, files.keys() & {LOCK})


def clear_neffs(location: str) -> None:
    """Remove every NEFF, which leaves its entry to be compiled again."""
    for entry, files in entries(location).items():
        _remove(entry, files.keys() & {DONE, NEFF})


def _last_used(files: Mapping[str, FileInfo]) -> float:
    return max((file.modified for file in files.values()), default=0)


class _SizeIndex:
    """The size and last use of each entry. Listing a large cache is slow, so several evictions share one."""

    def __init__(self, location: str) -> None:
        found = entries(location)
        self._sizes = {entry: sum(file.nbytes for file in files.values()) for entry, files in found.items()}
        self.nbytes = sum(self._sizes.values())
        uses = ((_last_used(files), entry) for entry, files in found.items())
        self.by_use = deque(sorted(uses, key=lambda use: use[0]))
        self.uses_left = len(found) // _ENTRIES_PER_EVICTION

    def recount(self, entry: Entry) -> dict[str, FileInfo]:
        files = entries(entry.location, entry.name("")).get(entry, {})
        size = sum(file.nbytes for file in files.values())
        self.nbytes += size - self._sizes.get(entry, 0)
        self._sizes[entry] = size
        return files


_size_indexes: dict[str, _SizeIndex] = {}


def evict(location: str, most_bytes: int, safe_days: float, keep: Collection[Entry] = ()) -> None:
    """Remove the least recently used entries until the rest fit in `most_bytes`.

    Entries used within `safe_days` stay, as do those in `keep`, which the caller has just used. Entries that
    other processes add are counted when the index is next rebuilt.
    """
    index, kept = _size_indexes.pop(location, None), {entry for entry in keep if entry.location == location}
    if index and index.by_use and index.uses_left >= len(kept) > 0:
        index.uses_left -= len(kept)
        for entry in kept:
            index.recount(entry)
    else:
        index = _SizeIndex(location)
    stale_before = time.time() - safe_days * _SECONDS_PER_DAY
    while index.nbytes > most_bytes and index.by_use and index.by_use[0][0] <= stale_before:
        used, entry = index.by_use.popleft()
        files = index.recount(entry)
        is_unused = entry not in kept and _last_used(files) <= used
        if files and is_unused and _state(entry, files) is not State.LOCKED:
            cache_log.info("[localneuron] Evicting %s to stay within %d bytes.", entry.key, most_bytes)
            _remove(entry, files)
            index.recount(entry)
    _size_indexes[location] = index
