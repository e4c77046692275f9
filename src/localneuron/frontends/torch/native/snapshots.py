"""Snapshots of the caching allocator and its history, in the form that PyTorch's memory viewer reads."""

import itertools
import os
import pickle
import sys
import time
import traceback
from collections import deque
from typing import Any

from localneuron.files import atomic_write
from localneuron.frontends.torch.native import backend, devices

Entry = dict[str, Any]

_HERE = os.path.dirname(__file__)


class _History:
    def __init__(self) -> None:
        self.is_on = self.has_stacks = False
        self.trace: deque[tuple[int, Entry]] = deque(maxlen=0)  # With each entry's device.
        self.stacks: dict[tuple[int, int], list[Entry]] = {}  # Of the live blocks, by device and address.

    def stack(self) -> list[Entry]:
        return [
            {"filename": frame.f_code.co_filename, "line": line, "name": frame.f_code.co_name}
            for frame, line in (traceback.walk_stack(sys._getframe()) if self.has_stacks else ())
            if not frame.f_code.co_filename.startswith(_HERE)
        ]

    def add(self, action: str, device: int, address: int, size: int, frames: list[Entry]) -> None:
        entry = {"action": action, "addr": address, "size": size, "stream": 0, "frames": frames}
        self.trace.append((device, entry | {"time_us": time.time_ns() // 1000}))


_history = _History()


def catch_up() -> None:
    """Take the blocks that the backend has logged. It calls this after each allocation, for the stack."""
    for device, address, size in backend.rows("take_history", 3):
        if size > 0:
            frames = _history.stacks[device, address] = _history.stack()
            _history.add("alloc", device, address, size, frames)
        else:
            frames = _history.stacks.pop((device, address), [])
            for action in ("free_requested", "free_completed"):
                _history.add(action, device, address, -size, frames)


def note(action: str, device: int, address: int, size: int) -> None:
    if _history.is_on:
        catch_up()
        _history.add(action, device, address, size, _history.stack())


def record_memory_history(
    enabled: str | bool | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int = sys.maxsize,
    device: Any = None,
    clear_history: bool = False,
) -> None:
    """Start recording allocations with their Python stacks, or with `enabled=None` stop."""
    if enabled not in ("all", "state", True, False, None):
        raise ValueError(f"enabled must be 'all', 'state' or None, not {enabled!r}")
    catch_up()
    _history.is_on, _history.has_stacks = bool(enabled), context is not None
    kept = _history.trace if enabled and not clear_history else ()
    _history.trace = deque(kept, 0 if enabled == "state" else max_entries)
    if not enabled:
        _history.stacks.clear()
    backend.call("keep_history", _history.is_on)


def segments(device: int) -> list[Entry]:
    found = []
    for start, group in itertools.groupby(backend.rows("list_blocks", 5, device), lambda row: row[3]):
        rows = list(group)
        blocks = [
            {
                "address": address,
                "size": size,
                "requested_size": requested,
                "state": "active_allocated" if requested else "inactive",
                "frames": _history.stacks.get((device, address), []),
            }
            for address, size, requested, *_ in rows
        ]
        allocated = sum(size for _, size, requested, *_ in rows if requested)
        found.append(
            {
                "device": device,
                "address": start,
                "total_size": sum(row[1] for row in rows),
                "allocated_size": allocated,
                "active_size": allocated,
                "requested_size": sum(row[2] for row in rows),
                "stream": 0,
                "segment_type": "small" if rows[0][4] else "large",
                "segment_pool_id": (0, 0),
                "frames": [],
                "blocks": blocks,
            }
        )
    return found


def snapshot(device: Any = None) -> Entry:
    """Return the segments of every device, and the history that has been recorded."""
    catch_up()
    traces: list[list[Entry]] = [[] for _ in range(devices.device_count())]
    for index, entry in _history.trace:
        traces[index].append(entry)
    return {"segments": [each for i in range(len(traces)) for each in segments(i)], "device_traces": traces}


def dump_snapshot(filename: str | os.PathLike[str] = "dump_snapshot.pickle") -> None:
    with atomic_write(filename) as file:
        pickle.dump(snapshot(), file)
