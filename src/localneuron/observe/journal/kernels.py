"""Describe the predicted time of a graph's NKI kernels, by engine and by source line."""

import hashlib
from collections import Counter, defaultdict

import numpy as np

from localneuron.errors import Source
from localneuron.graph.ir import Node
from localneuron.kernels.node import kernel_of, timeline_of
from localneuron.kernels.schedule import Slot, Timeline
from localneuron.observe.journal.entries import Entry
from localneuron.targets.chips import Chip

_MOST_KERNELS = 32  # Of one graph.
_MOST_LINES = 5  # Of one engine.
_BINS = 64


def _activity(slots: list[Slot], seconds: float, cores: int) -> list[float]:
    """Return the share of each of equal parts of `seconds` for which the slots run."""
    edges = np.linspace(0, seconds, _BINS + 1)
    starts = np.array([slot.start for slot in slots])

    def time_since(events: np.ndarray) -> np.ndarray:
        before = np.searchsorted(events := np.sort(events), edges)
        return before * edges - np.append(0, events.cumsum())[before]

    worked = time_since(starts) - time_since(starts + [slot.seconds for slot in slots])
    return (np.diff(worked) * _BINS / (seconds * cores)).clip(0, 1).round(2).tolist()


def _engines(timeline: Timeline, sampling: float) -> dict[str, Entry]:
    slots: dict[str, dict[Source | None, list[Slot]]] = defaultdict(lambda: defaultdict(list))
    for slot in timeline.slots:
        slots[slot.engine][slot.source].append(slot)
    cores = len({slot.core for slot in timeline.slots})
    return {
        engine: {
            "utilization": min(busy / timeline.seconds, 1),
            "lines": [
                {
                    "source": source,
                    "ms": share * busy * 1e3,
                    "instructions": round(len(slots[engine][source]) * sampling),
                    "timeline": _activity(slots[engine][source], timeline.seconds / sampling, cores),
                }
                for source, share in timeline.lines(engine)[:_MOST_LINES]
            ],
        }
        for engine, busy in sorted(timeline.busy.items(), key=lambda item: -item[1])
        if busy
    }


def _described(node: Node, calls: int, chip: Chip, lnc_size: int) -> Entry:
    kernel, timeline = kernel_of(node), timeline_of(node, chip, lnc_size)
    spills = Counter(slot.source for slot in timeline.slots if slot.op == "spill" and slot.nbytes)
    return {
        "id": hashlib.sha256(node.attrs["backend_config"].encode()).hexdigest()[:16],
        "name": kernel.name,
        "inputs": [str(x.type) for x in node.operands],
        "calls": calls,
        "ms": timeline.seconds * 1e3,
        "bottleneck": timeline.bottleneck,
        "advice": timeline.advice,
        "instructions": timeline.instructions,
        "flops": timeline.flops,
        "hbm_bytes": timeline.hbm_bytes,
        "spilled_bytes": timeline.spilled_bytes,
        "spilled_at": max(spills, key=spills.__getitem__, default=None),
        "engines": _engines(timeline, kernel.sampling),
    }


def describe(nodes: list[Node], chip: Chip, lnc_size: int) -> list[Entry]:
    """Describe each distinct kernel among a graph's calls of kernels."""
    calls = defaultdict(list)
    for node in nodes:
        calls[node.attrs["backend_config"]].append(node)
    return [_described(same[0], len(same), chip, lnc_size) for same in list(calls.values())[:_MOST_KERNELS]]
