"""List, evict and remove a cache's entries. Nothing here touches a file that localneuron did not write."""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from enum import StrEnum

from localneuron.compiler.cache.entry import (
    DONE,
    FILES,
    LOCK,
    LOG,
    MANIFEST,
    NEFF,
    VERSION_FOLDER,
    Entry,
    open_store,
)
from localneuron.compiler.cache.log import cache_log
from localneuron.compiler.cache.store import Stored

_SECONDS_PER_DAY = 86400
_OURS = re.compile(
    r"(neuronxcc-[\d.]+\+localneuron)/(MODULE_[^/]+\+[0-9a-f]{8})/"
    rf"((?:{'|'.join(map(re.escape, FILES))})(?:\.[0-9a-f]{{8}}\.partial)?)"
)


class State(StrEnum):
    TODO = "todo"
    LOCKED = "locked"
    DONE = "done"
    FAILED = "failed"


def entries(location: str, prefix: str = "neuronxcc-") -> dict[Entry, dict[str, Stored]]:
    """Our entries whose names start with `prefix`, each with its files."""
    found: dict[Entry, dict[str, Stored]] = defaultdict(dict)
    for name, stored in sorted(open_store(location).files(prefix).items()):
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
    """This compiler version's entries."""
    states: dict[State, list[Entry]] = {state: [] for state in State}
    for entry, files in entries(location, f"{VERSION_FOLDER}/").items():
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
    """Each compiled entry becomes one to do."""
    for entry, files in entries(location).items():
        _remove(entry, files.keys() & {DONE, NEFF})


def evict(location: str, most_bytes: int, safe_days: float, keep: Collection[Entry] = ()) -> None:
    """Remove the least recently used entries until the rest fit, but none that was used in `safe_days`."""
    found = entries(location)
    sizes = {entry: sum(file.nbytes for file in files.values()) for entry, files in found.items()}
    last_used = {entry: max(file.modified for file in files.values()) for entry, files in found.items()}
    excess, stale_before = sum(sizes.values()) - most_bytes, time.time() - safe_days * _SECONDS_PER_DAY
    for entry in sorted(found, key=last_used.__getitem__):
        if excess <= 0 or last_used[entry] > stale_before:
            return
        if entry not in keep and _state(entry, found[entry]) is not State.LOCKED:
            cache_log.info("[localneuron] Evicting %s to stay within %d bytes.", entry.key, most_bytes)
            _remove(entry, found[entry])
            excess -= sizes[entry]
