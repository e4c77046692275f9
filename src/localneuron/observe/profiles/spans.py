"""Either kind of profile as rows of timed spans, which is what every viewer draws."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from localneuron.observe.profiles.ntff import ENGINES, DeviceProfile, Instruction
from localneuron.observe.profiles.trace import HARDWARE, NO_CORE, Event, Trace

GROUPINGS = ("instance_id", "process_id", "lnc_idx", "thread_id", "worker_gid")
PRIMARY, SECONDARY = GROUPINGS[:2], GROUPINGS[2:4]


class Span(NamedTuple):
    start: int  # Nanoseconds, as is the next.
    duration: int
    name: str
    details: Mapping[str, Any]


class Track(NamedTuple):
    """One row of a timeline, whose spans are in order and do not overlap."""

    group: str
    name: str
    kind: str  # An engine, or "host".
    spans: list[Span]


def _laid_out(group: str, name: str, kind: str, spans: Iterable[Span]) -> list[Track]:
    """Lay spans out on tracks. A span that overlaps another goes on a further track of the same name."""
    lanes: list[list[Span]] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.duration)):
        lane = next((lane for lane in lanes if lane[-1].start + lane[-1].duration <= span.start), None)
        if lane is None:
            lanes.append(lane := [])
        lane.append(span)
    return [Track(group, name, kind, lane) for lane in lanes]


def details_of(row: Instruction) -> dict[str, Any]:
    place = f"{row.source.file}:{row.source.line}" if row.source else ""
    details = {
        "operands": row.operands,
        "hlo_name": row.hlo_name,
        "layer": row.source.module if row.source else "",
        "source_location": place,
        "flops": row.flops,
        "hbm_read_bytes": row.read_bytes,
        "hbm_write_bytes": row.write_bytes,
    }
    return {key: value for key, value in details.items() if value}


def place_of(profile: DeviceProfile) -> str:
    core = f"ND {profile.device} NC {profile.nc}"
    return core if profile.rank is None else f"Rank {profile.rank}, {core}"


def of_device(profile: DeviceProfile, starts: Sequence[int] = (0,), group: str = "") -> list[Track]:
    """Make the tracks of a device profile, repeated for each execution that begins at one of `starts`."""
    by_engine: dict[str, list[Span]] = {engine: [] for engine in ENGINES}
    for row in profile.instructions:
        begin, details = round(row.start), details_of(row)
        duration = round(row.start + row.duration) - begin
        by_engine[row.engine] += [Span(start + begin, duration, row.opcode, details) for start in starts]
    group = group or f"{place_of(profile)} (predicted)"
    return [track for e, spans in by_engine.items() for track in _laid_out(group, ENGINES[e], e, spans)]


def row_name(event: Event) -> str:
    if event.type == "framework":
        return f"framework-{event.thread}"
    kind = "hw" if event.type in HARDWARE else "nrt"
    return kind if event.core == NO_CORE else f"{kind}-nc-{event.core:03}"


def _label(trace: Trace, event: Event, keys: Sequence[str]) -> Iterator[str]:
    rank = "" if trace.rank is None else f" (rank {trace.rank})"
    labels = {
        "instance_id": trace.instance_id,
        "process_id": f"pid {trace.pid}{rank}",
        "worker_gid": "" if trace.rank is None else f"rank {trace.rank}",
        "lnc_idx": "" if event.core == NO_CORE else f"NC {event.core}",
        "thread_id": "" if event.type in HARDWARE else f"thread {event.thread}",
    }
    return filter(None, (labels[key] for key in keys))


def of_system(
    traces: Iterable[Trace], primary: Sequence[str] = PRIMARY, secondary: Sequence[str] = SECONDARY
) -> list[Track]:
    """Make the tracks of system profiles. The processes share the wall clock, and so one timeline."""
    rows: dict[tuple[str, str, str], list[Span]] = {}
    for trace in traces:
        known: dict[tuple[str, int, int], list[Span]] = {}
        for event in trace.events:
            if (key := (event.type, event.core, event.thread)) not in known:
                title, kind = ("framework" if event.type == "framework" else "runtime"), "host"
                if event.type == "cc_running":
                    title, kind = "collectives (predicted)", "collectives"
                elif event.type in HARDWARE:
                    title, kind = "device (predicted)", "tensor"
                group, name = (" ".join(_label(trace, event, keys)) for keys in (primary, secondary))
                known[key] = rows.setdefault((group or "process", f"{name} {title}".strip(), kind), [])
            details = {**event.details, "size": event.size} if event.size else event.details
            known[key].append(Span(event.timestamp, event.duration, event.name, details))
    return [track for key in sorted(rows) for track in _laid_out(*key, rows[key])]
