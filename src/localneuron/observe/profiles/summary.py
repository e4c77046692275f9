"""The totals of a device profile, under the names that `neuron-profile` gives them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from fnmatch import fnmatch
from typing import Any, NamedTuple

from localneuron import differences
from localneuron.errors import Source
from localneuron.observe.profiles.ntff import ENGINES, DeviceProfile, Instruction
from localneuron.targets.chips import TARGETS

differences.Matched(
    "`summary-json` is an object of summaries by name, and percentages are fractions.", "inferred"
)

_PREFIXES = {engine: f"{engine}_engine" for engine in ENGINES} | {"dma": "dma", "collectives": "cc_op"}

TERMS = {
    "total_time": "Predicted seconds of one execution on the device.",
    "event_count": "Rows in the timeline: a few for each stage of a graph, or a kernel's instructions.",
    "bottleneck": "The engine that is active for longest.",
    "nd_idx, nc_idx": "The device, and the core within it.",
    "*_active_time": "Seconds in which the engine, or for total any engine, works on at least one row.",
    "*_active_time_percent": "That time as a share of total_time, from 0 to 1.",
    "*_instruction_count": "The engine's rows.",
    "model_flops": "Floating-point operations in matmuls and convolutions.",
    "mfu_estimated_percent": "model_flops as a share of the tensor engine's peak in total_time, from 0 to 1.",
    "hfu_estimated_percent": "The same: the cost model counts no operations beyond the model's.",
    "hbm_read_bytes, hbm_write_bytes": "Bytes moved from and to device memory.",
    "mbu_estimated_percent": "Those bytes as a share of what HBM could move in total_time, from 0 to 1.",
    "spill_save_bytes, spill_reload_bytes": "Intermediate values that SBUF could not keep, half each.",
    "mm_arithmetic_intensity": "model_flops for each byte moved.",
    "peak_flops_bandwidth_ratio": "The intensity above which the core is bound by compute.",
}


class Line(NamedTuple):
    """What one source line costs."""

    source: Source | None
    nanoseconds: float  # Summed over the engines.
    engine: str  # The engine that works longest on it.
    rows: int
    flops: int
    hbm_bytes: int


def meaning_of(metric: str) -> str:
    return next(text for names, text in TERMS.items() if any(fnmatch(metric, x) for x in names.split(", ")))


def active_spans(rows: Iterable[Instruction]) -> list[list[float]]:
    """Merge rows into the spans, as start and end, in which at least one of them runs."""
    spans: list[list[float]] = []
    for start, end in sorted((row.start, row.start + row.duration) for row in rows):
        if spans and start <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([start, end])
    return spans


def active_ns(rows: Iterable[Instruction]) -> float:
    return sum(end - start for start, end in active_spans(rows))


def summarise(profile: DeviceProfile) -> dict[str, Any]:
    by_engine: dict[str, list[Instruction]] = {engine: [] for engine in reversed(ENGINES)}
    for row in profile.instructions:
        by_engine[row.engine].append(row)
    active = {engine: active_ns(rows) / 1e9 for engine, rows in by_engine.items()}
    seconds, engines = profile.duration / 1e9, TARGETS[profile.target].engines
    flops = sum(row.flops for row in profile.instructions)
    read = sum(row.read_bytes for row in profile.instructions)
    written = sum(row.write_bytes for row in profile.instructions)
    peak = engines.flops * profile.lnc_size
    bandwidth = engines.hbm_bytes_per_second * profile.lnc_size

    def share(amount: float) -> float:
        return amount / seconds if seconds else 0.0

    summary: dict[str, Any] = {
        "model_name": profile.name,
        "figures": "predicted",
        "nd_idx": profile.device,
        "nc_idx": profile.nc,
        "total_time": seconds,
        "event_count": len(profile.instructions),
        "bottleneck": max(active, key=active.__getitem__) if profile.instructions else "none",
    }
    for engine, rows in by_engine.items():
        summary[f"{_PREFIXES[engine]}_active_time"] = active[engine]
        summary[f"{_PREFIXES[engine]}_active_time_percent"] = share(active[engine])
        summary[f"{_PREFIXES[engine]}_instruction_count"] = len(rows)
    summary |= {
        "total_active_time": (busy := active_ns(profile.instructions) / 1e9),
        "total_active_time_percent": share(busy),
        "model_flops": flops,
        "mfu_estimated_percent": share(flops / peak),
        "hfu_estimated_percent": share(flops / peak),
        "hbm_read_bytes": read,
        "hbm_write_bytes": written,
        "mbu_estimated_percent": share((read + written) / bandwidth),
        "spill_save_bytes": profile.spilled_bytes // 2,
        "spill_reload_bytes": profile.spilled_bytes // 2,
        "mm_arithmetic_intensity": flops / max(read + written, 1),
        "peak_flops_bandwidth_ratio": peak / bandwidth,
    }
    return summary | ({"execution_error": profile.error} if profile.error else {})


def lines(profile: DeviceProfile) -> list[Line]:
    """Total the cost of each source line, the costliest first."""
    grouped: dict[Source | None, list[Instruction]] = defaultdict(list)
    for row in profile.instructions:
        grouped[row.source and row.source._replace(operator="")].append(row)
    found = []
    for source, rows in grouped.items():
        busy: Counter[str] = Counter()
        for row in rows:
            busy[row.engine] += round(row.duration)
        flops, moved = sum(row.flops for row in rows), sum(row.read_bytes + row.write_bytes for row in rows)
        found.append(Line(source, busy.total(), busy.most_common(1)[0][0], len(rows), flops, moved))
    return sorted(found, key=lambda line: -line.nanoseconds)
