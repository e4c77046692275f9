"""The caching allocator's statistics, as `torch.neuron.memory` gives them. All are predicted."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from localneuron.device.memory_report import format_bytes
from localneuron.frontends.torch.native import allocator, devices, snapshots
from localneuron.frontends.torch.native.allocator import empty_cache
from localneuron.frontends.torch.native.devices import Device
from localneuron.frontends.torch.native.snapshots import dump_snapshot as _dump_snapshot
from localneuron.frontends.torch.native.snapshots import record_memory_history as _record_memory_history
from localneuron.frontends.torch.native.snapshots import snapshot as _snapshot

__all__ = [
    "_dump_snapshot",
    "_record_memory_history",
    "_snapshot",
    "empty_cache",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "peak_memory_stats",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "segment_pool_analysis",
    "segment_pool_analysis_summary",
]

_SUMMARY = {
    "Allocated memory": "allocated_bytes",
    "Active memory": "active_bytes",
    "Reserved memory": "reserved_bytes",
    "Allocations": "allocation",
    "Segments": "segment",
}


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    with allocator.current().opened(devices.index_of(device)) as heap:
        return heap.report()


def _flattened(stats: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, value in stats.items():
        yield from (
            _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
        )


def memory_stats(device: Device = None) -> dict[str, int]:
    """Return the statistics under flat keys, such as `allocated_bytes.all.current`."""
    return OrderedDict(sorted(_flattened(memory_stats_as_nested_dict(device))))


def peak_memory_stats(device: Device = None) -> dict[str, int]:
    return {key: value for key, value in memory_stats(device).items() if key.endswith(".peak")}


def memory_allocated(device: Device = None) -> int:
    return memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"]


def max_memory_allocated(device: Device = None) -> int:
    return memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["peak"]


def memory_reserved(device: Device = None) -> int:
    return memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["current"]


def max_memory_reserved(device: Device = None) -> int:
    return memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["peak"]


def reset_peak_memory_stats(device: Device = None) -> None:
    with allocator.current().opened(devices.index_of(device)) as heap:
        for stat in heap.every_stat():
            stat.peak = stat.current


def reset_accumulated_memory_stats(device: Device = None) -> None:
    with allocator.current().opened(devices.index_of(device)) as heap:
        heap.retries = heap.failures = 0
        for stat in heap.every_stat():
            stat.risen, stat.start = 0, stat.current


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    """Return the statistics as a table. Unless it is `abbreviated`, each pool has a row of its own."""
    stats, columns = memory_stats_as_nested_dict(device), ("current", "peak", "allocated", "freed")
    lines = [f"Neuron memory summary, neuron:{devices.index_of(device)} (predicted)"]
    lines.append(" " * 20 + "".join(f"{column.capitalize():>14}" for column in columns))
    for title, key in _SUMMARY.items():
        show = format_bytes if key.endswith("_bytes") else str
        pools = {} if abbreviated else {"large_pool": "  from large pool", "small_pool": "  from small pool"}
        for pool, label in ({"all": title} | pools).items():
            lines.append(f"{label:<20}" + "".join(f"{show(stats[key][pool][x]):>14}" for x in columns))
    lines.append(f"OOMs: {stats['num_ooms']}, retries: {stats['num_alloc_retries']}")
    return "\n".join(lines) + "\n"


def segment_pool_analysis(device: Device = None) -> dict[str, dict[str, float]]:
    """Return how full and how fragmented each pool is."""
    found, pools = snapshots.segments(devices.index_of(device)), {}
    for kind in ("small", "large"):
        segments = [each for each in found if each["segment_type"] == kind]
        free = [x["size"] for each in segments for x in each["blocks"] if x["state"] == "inactive"]
        pools[f"{kind}_pool"] = {
            "segments": len(segments),
            "reserved_bytes": sum(each["total_size"] for each in segments),
            "allocated_bytes": sum(each["allocated_size"] for each in segments),
            "free_bytes": sum(free),
            "largest_free_block": max(free, default=0),
            "fragmentation": 1 - max(free) / sum(free) if free else 0.0,
        }
    return pools


def segment_pool_analysis_summary(device: Device = None) -> str:
    return "".join(
        f"{name}: {pool['segments']} segments, {format_bytes(int(pool['allocated_bytes']))} allocated of "
        f"{format_bytes(int(pool['reserved_bytes']))} reserved, {pool['fragmentation']:.0%} fragmented\n"
        for name, pool in segment_pool_analysis(device).items()
    )
