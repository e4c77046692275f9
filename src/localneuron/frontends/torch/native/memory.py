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

# No allocation here waits for pending work, and Python's numbers take no device memory.
_NEVER_COUNTED = """
    num_alloc_deferred num_alloc_drain_retry_ok num_alloc_drain_retry_fail num_scalar_cache_hits
    num_scalar_cache_misses scalar_cache_size
""".split()
_SUMMARY = {
    "Allocated Memory": "allocated_bytes",
    "Active Memory": "active_bytes",
    "Reserved Memory": "reserved_bytes",
    "Allocations": "allocation",
    "Segments": "segment",
}


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    with allocator.current().opened(devices.index_of(device)) as heap:
        return heap.report() | dict.fromkeys(_NEVER_COUNTED, 0)


def _flattened(stats: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, value in stats.items():
        yield from (
            _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
        )


def memory_stats(device: Device = None) -> dict[str, int]:
    """Return the statistics under flat keys, such as `allocated_bytes.all.current`."""
    return OrderedDict(sorted(_flattened(memory_stats_as_nested_dict(device))))


def peak_memory_stats(device: Device = None) -> dict[str, Any]:
    """Return the statistics as they were when the most bytes were allocated."""
    with allocator.current().opened(devices.index_of(device)) as heap:
        timestamp, then = heap.at_highest
        return {key: then[key] for key in ("allocated_bytes", "reserved_bytes", "active_bytes")} | {
            "valid": heap.highest > 0,
            "timestamp_ns": timestamp,
            "internal_fragmentation": heap.highest - then["active_bytes"]["current"],
            "allocation_requests": then["allocation"]["allocated"],
            "num_tensor_frees": then["allocation"]["freed"],
            "num_alloc_retries": heap.retries,
            "num_ooms": heap.failures,
        }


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
    lines = [f"Neuron Memory Summary, Device {devices.index_of(device)} (predicted)"]
    lines.append(" " * 20 + "".join(f"{column.capitalize():>14}" for column in columns))
    for title, key in _SUMMARY.items():
        show = format_bytes if key.endswith("_bytes") else str
        pools = {} if abbreviated else {"large_pool": "  from large pool", "small_pool": "  from small pool"}
        for pool, label in ({"all": title} | pools).items():
            lines.append(f"{label:<20}" + "".join(f"{show(stats[key][pool][x]):>14}" for x in columns))
    lines.append(f"OOMs: {stats['num_ooms']}, retries: {stats['num_alloc_retries']}")
    return "\n".join(lines) + "\n"


def segment_pool_analysis(device: Device = None) -> dict[str, Any]:
    """Return how much memory is free, and how scattered. What no segment holds counts as one piece."""
    segments, stats = snapshots.segments(devices.index_of(device)), memory_stats(device)
    used = {key: stats[f"{key}.all.current"] for key in ("allocated_bytes", "reserved_bytes", "active_bytes")}
    cached = [x["size"] for each in segments for x in each["blocks"] if x["state"] == "inactive"]
    total = devices.get_device_properties(device).total_memory
    free = [*cached, unreserved := total - used["reserved_bytes"]]
    return used | {
        "num_segments": len(segments),
        "free_chunks": len(free),
        "largest_free": max(free),
        "total_free": sum(free),
        "nrt_free": unreserved,
        "cached_free": sum(cached),
        "total_hbm": total,
        "internal_fragmentation": used["allocated_bytes"] - used["active_bytes"],
        "external_fragmentation": sum(free) - max(free),
        "address_span": used["reserved_bytes"],
        "fragmentation_index": 1 - max(free) / max(sum(free), 1),
        "memory_density": float(bool(segments)),
    }


def segment_pool_analysis_summary(device: Device = None) -> str:
    rows = (f"  {key:<24}{value:>20,}\n" for key, value in segment_pool_analysis(device).items())
    return f"Segment pool of neuron:{devices.index_of(device)} (predicted)\n{''.join(rows)}"
