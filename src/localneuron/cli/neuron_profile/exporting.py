"""Export profiles as text, JSON and Perfetto traces. Field numbers are those of `perfetto_trace.proto`."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from localneuron.analysis.units import columns
from localneuron.graph.wire import field, message
from localneuron.observe.profiles import spans, summary
from localneuron.observe.profiles.ntff import ENGINES, DeviceProfile
from localneuron.observe.profiles.spans import Track
from localneuron.observe.profiles.trace import HARDWARE, NO_CORE, TYPES, Trace
from localneuron.runtime_log import printable

Counters = Mapping[str, Sequence[tuple[int, float]]]

_BEGIN, _END, _COUNTER = 1, 2, 4
_SEQUENCE = field(10, 1)
_FRAMEWORK_TYPE = 99999


def _descriptor(fields: dict[int, Any]) -> bytes:
    return field(1, field(60, message(fields)) + _SEQUENCE)


def _event(time: int, body: bytes) -> bytes:
    return field(1, field(8, time) + field(11, body) + _SEQUENCE)


def _perfetto_trace(tracks: Sequence[Track], counters: Counters) -> Iterator[bytes]:
    @cache
    def annotation(name: str, value: Any) -> bytes:
        return field(4, field(10, name) + (field(4, value) if isinstance(value, int) else field(6, value)))

    groups = {group: number for number, group in enumerate(dict.fromkeys(t.group for t in tracks), 1)}
    for group, number in groups.items():
        yield _descriptor({1: number, 3: message({1: number, 6: group})})
    for uuid, track in enumerate(tracks, len(groups) + 1):
        yield _descriptor({1: uuid, 2: track.name, 5: groups[track.group]})
        begin, end = message({9: _BEGIN, 11: uuid}), message({9: _END, 11: uuid})
        for span in track.spans:
            notes = b"".join(annotation(*pair) for pair in span.details.items())
            yield _event(span.start, begin + field(23, span.name) + notes)
            yield _event(span.start + span.duration, end)
    for uuid, (name, points) in enumerate(counters.items(), len(groups) + len(tracks) + 1):
        yield _descriptor({1: uuid, 2: name, 8: b""})
        for time, value in points:
            yield _event(time, message({9: _COUNTER, 11: uuid, 44: float(value)}))


def _of_process(trace: Trace) -> dict[str, Any]:
    totals: dict[str, Any] = {"instance_id": trace.instance_id, "process_id": trace.pid}
    for type in TYPES:
        if times := [event.duration for event in trace.events if event.type == type]:
            clock = "predicted" if type in HARDWARE else "host"
            totals |= {f"{type}_count": len(times), f"{type}_{clock}_time": sum(times) / 1e9}
    return totals


def bucket(prefix: str, content: object) -> str:
    return f"{prefix}_{hashlib.sha1(repr(content).encode(), usedforsecurity=False).hexdigest()}"


def summaries(devices: Sequence[DeviceProfile], traces: Sequence[Trace]) -> dict[str, dict[str, Any]]:
    found = {bucket("n", (index, each)): summary.summarise(each) for index, each in enumerate(devices)}
    return found | {f"{trace.instance_id}_pid_{trace.pid}": _of_process(trace) for trace in traces}


def as_text(tables: dict[str, dict[str, Any]]) -> str:
    def shown(value: Any) -> str:
        return f"{value:.6g}" if isinstance(value, float) else printable(str(value))

    blocks = (columns([(key, shown(value)) for key, value in t.items()], left=2) for t in tables.values())
    return "\n\n".join("\n".join(block) for block in blocks)


def _json(table: dict[str, Sequence[Any]]) -> Iterator[bytes]:
    """Encode a table as JSON, with one record on each line."""
    for index, (key, records) in enumerate(table.items()):
        lines = ",\n".join(f"    {json.dumps(record)}" for record in records)
        yield f'{"," if index else "{"}\n  "{key}": [\n{lines}\n  ]'.encode()
    yield b"\n}\n"


def device_json(profiles: Sequence[DeviceProfile]) -> Iterator[bytes]:
    def records(profile: DeviceProfile) -> Iterator[dict[str, Any]]:
        rank = {} if profile.rank is None else {"rank": profile.rank}
        for row in sorted(profile.instructions, key=lambda row: row.start):
            details = {"hlo_name": "", "operands": "", "source_location": ""} | spans.details_of(row)
            timing = {"timestamp": round(row.start), "duration": round(row.duration)}
            place = {"nki_source_location": details["source_location"]}
            yield timing | {"label": ENGINES[row.engine], "opcode": row.opcode} | details | place | rank

    instructions = [record for profile in profiles for record in records(profile)]
    return _json({"summary": list(map(summary.summarise, profiles)), "instruction": instructions})


def system_json(traces: Sequence[Trace]) -> Iterator[bytes]:
    events, memory, cpus, ids = [], [], [], itertools.count(1)
    for trace in traces:
        where = {"instance_id": trace.instance_id}
        for event in trace.events:
            record = {
                "id": next(ids),
                "parent_id": 0,
                "name": event.name,
                "type": _FRAMEWORK_TYPE if event.type == "framework" else TYPES.index(event.type),
                "group": spans.row_name(event),
                "timestamp": event.timestamp,
                "duration": event.duration,
                "clock": "predicted" if event.type in HARDWARE else "host",
                "process_id": str(trace.pid),
                "thread_id": event.thread,
                **({} if event.core == NO_CORE else {"lnc_idx": str(event.core)}),
                **({"size": str(event.size)} if event.size else {}),
            }
            events.append(record | where | dict(event.details))
        for time, used, share in trace.memory:
            memory.append({"timestamp": time, "duration": 1, "usage": used, "percent_usage": share} | where)
        for time, shares in trace.cpu:
            sample = {"timestamp": time, "duration": 1} | where
            cpus += [sample | {"cpu_id": str(cpu), "util": share} for cpu, share in enumerate(shares)]
    return _json({"trace_events": events, "mem_usage": memory, "cpu_util": cpus})


def device_perfetto(profiles: Sequence[DeviceProfile]) -> Iterator[bytes]:
    counters = {
        f"{spans.place_of(profile)} scratchpad bytes (predicted)": [
            (round(profile.duration * step / len(profile.scratchpad)), float(nbytes))
            for step, nbytes in enumerate(profile.scratchpad)
        ]
        for profile in profiles
        if any(profile.scratchpad)
    }
    return _perfetto_trace([track for each in profiles for track in spans.of_device(each)], counters)


def system_perfetto(traces: Sequence[Trace], tracks: Sequence[spans.Track]) -> Iterator[bytes]:
    counters: dict[str, list[tuple[int, float]]] = {}
    for trace in traces:
        loads = [(time, sum(shares) / max(len(shares), 1)) for time, shares in trace.cpu]
        used = [(time, float(nbytes)) for time, nbytes, _ in trace.memory]
        for name, points in ("host CPU percent", loads), ("host memory bytes", used):
            counters.setdefault(f"{trace.instance_id} {name}", []).extend(points)
    return _perfetto_trace(tracks, {name: sorted(points) for name, points in counters.items()})
