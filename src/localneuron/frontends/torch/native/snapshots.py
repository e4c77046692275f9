"""Snapshots of the caching allocator and its history, in the form that PyTorch's memory viewer reads."""

import os
import pickle
import sys
import time
import traceback
from collections import deque
from typing import Any

from localneuron.files import atomic_write
from localneuron.frontends.torch.native import allocator, devices
from localneuron.frontends.torch.native.blocks import Block, blocks_of

Entry = dict[str, Any]

_HERE = os.path.dirname(__file__)


class _History:
    def __init__(self) -> None:
        self.has_stacks = False
        self.trace: deque[tuple[int, Entry]] = deque(maxlen=0)  # With each entry's device.
        self.stacks: dict[tuple[int, int], list[Entry]] = {}  # Of the live blocks, by device and address.

    def stack(self) -> list[Entry]:
        return [
            {"filename": frame.f_code.co_filename, "line": line, "name": frame.f_code.co_name}
            for frame, line in (traceback.walk_stack(sys._getframe()) if self.has_stacks else ())
            if not frame.f_code.co_filename.startswith(_HERE)
        ]

    def add(self, action: str, device: int, address: int, size: int) -> None:
        frames = self.stacks.pop((device, address), []) if action == "free" else self.stack()
        if action == "alloc":
            self.stacks[device, address] = frames
        entry = {
            "addr": address,
            "size": size,
            "stream": 0,
            "frames": frames,
            "time_us": time.time_ns() // 1000,
        }
        for each in ("free_requested", "free_completed") if action == "free" else [action]:
            self.trace.append((device, entry | {"action": each, "device": device}))


_history = _History()


def record_memory_history(
    enabled: str | bool | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int = sys.maxsize,
    device: Any = None,
    clear_history: bool = False,
) -> None:
    """Start recording allocations with their Python stacks, or with `enabled=None` stop."""
    if context not in ("all", "alloc", "state", "never", None) or stacks not in ("all", "python"):
        raise ValueError(f"Invalid context {context!r} or stacks {stacks!r}")
    enabled = None if enabled == "none" else enabled
    with (blocks := allocator.current()).opened(devices.current_device()):
        blocks.history = _history.add if enabled else None
    _history.has_stacks = context not in (None, "never")
    if enabled:
        _history.trace = deque(
            () if clear_history else _history.trace, 0 if enabled == "state" else max_entries
        )


def _segment(device: int, first: Block, is_small: bool) -> Entry:
    blocks = list(blocks_of(first))
    allocated = sum(block.size for block in blocks if block.requested)
    return {
        "device": device,
        "address": first.address,
        "total_size": sum(block.size for block in blocks),
        "allocated_size": allocated,
        "active_size": allocated,
        "requested_size": sum(block.requested for block in blocks),
        "stream": 0,
        "is_small": is_small,
        "segment_type": "small" if is_small else "large",
        "segment_pool_id": (0, 0),
        "frames": [],
        "blocks": [
            {
                "address": block.address,
                "size": block.size,
                "requested_size": block.requested,
                "state": "active_allocated" if block.requested else "inactive",
                "frames": _history.stacks.get((device, block.address), []),
            }
            for block in blocks
        ],
    }


def segments(device: int) -> list[Entry]:
    with allocator.current().opened(device) as heap:
        return [_segment(device, first, first.pool is heap.small) for first in heap.segments.values()]


def snapshot(device: Any = None) -> Entry:
    """Return the segments of every device, and the history that has been recorded."""
    found = [each for index in range(devices.device_count()) for each in segments(index)]
    traces: list[list[Entry]] = [[] for _ in range(devices.device_count())]
    for index, entry in _history.trace:
        traces[index].append(entry)
    return {"segments": found, "device_traces": traces}


def dump_snapshot(filename: str | os.PathLike[str] = "dump_snapshot.pickle") -> None:
    with atomic_write(filename) as file:
        pickle.dump(snapshot(), file)
