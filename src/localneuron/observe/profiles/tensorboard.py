"""A captured profile as files for TensorBoard: an XSpace for its profile plugin, and tables of operators."""

import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from localneuron import differences
from localneuron.errors import warn
from localneuron.files import atomic_write, make_folder
from localneuron.graph.wire import field, message
from localneuron.observe.profiles import ntff, spans, trace
from localneuron.observe.profiles.spans import Track
from localneuron.targets import releases

differences.NotBuilt(
    "Neuron's TensorBoard plugin, TensorBoard's capture button, and `nrt_sys_trace_*`",
    "Absent. AWS has ended the plugin, and TensorBoard's own profile plugin reads the profiler's files.",
)

_MOST_OPERATOR_SPANS = 100_000

Executions = list[tuple[ntff.DeviceProfile, list[int]]]  # Each NEFF on each core, and when it started there.


def load(folder: Path) -> tuple[list[Track], Executions]:
    """Load a captured profile. Executions are drawn with their operators, up to a limit on spans."""
    captured, starts = trace.read(folder), dict[str, list[int]]()
    for event in captured.events:
        if event.type == "nc_exec_running":
            name = f"{event.details['model_id']}_instid_0_vnc_{event.core}.ntff"
            starts.setdefault(name, []).append(event.timestamp)
    executions = [(ntff.read(folder / name), at) for name, at in starts.items() if (folder / name).exists()]
    tracks = spans.of_system([captured])
    for profile, times in executions:
        drawn = times[: max(_MOST_OPERATOR_SPANS // len(executions) // (len(profile.instructions) + 1), 1)]
        tracks += spans.of_device(profile, drawn, f"{spans.place_of(profile)} {profile.name} (predicted)")
    return tracks, executions


def xspace(tracks: Sequence[Track]) -> bytes:
    """Encode tracks as an XSpace. Field numbers are those of TensorFlow's `xplane.proto`."""
    origin = min((track.spans[0].start for track in tracks), default=0)
    names: dict[str, int] = {}
    keys: dict[str, int] = {}

    def event(span: spans.Span) -> bytes:
        number = names.setdefault(span.name, len(names) + 1)
        stats = (
            message({1: keys.setdefault(key, len(keys) + 1), 4 if isinstance(value, int) else 5: value})
            for key, value in span.details.items()
        )
        timed = message({1: number, 2: (span.start - origin) * 1000, 3: span.duration * 1000})
        return field(4, timed + b"".join(field(4, stat) for stat in stats))

    plane = [field(2, "/host:CPU")]
    for number, track in enumerate(tracks, 1):
        name = (
            track.name if track.kind == "host" or "predicted" in track.name else f"{track.group} {track.name}"
        )
        plane.append(field(3, message({1: number, 2: name}) + b"".join(map(event, track.spans))))
    for slot, table in (4, names), (5, keys):
        plane += [field(slot, message({1: n, 2: message({1: n, 2: name})})) for name, n in table.items()]
    return field(1, b"".join(plane))


def _run_folder(parent: str | os.PathLike[str]) -> Path:
    return make_folder(Path(parent, time.strftime("%Y_%m_%d_%H_%M_%S")))


def write_xspace(plugins: str | os.PathLike[str], data: bytes) -> None:
    """Write an XSpace under `plugins`, which is the folder of that name in a log folder."""
    name = f"localneuron_{os.getpid()}_{time.time_ns() % 10**9}.xplane.pb"
    with atomic_write(_run_folder(Path(plugins, "profile")) / name) as file:
        file.write(data)


def _trace_events(tracks: Sequence[Track]) -> list[dict[str, Any]]:
    """Convert tracks to Chrome's trace format, which Perfetto opens too."""
    origin = min((track.spans[0].start for track in tracks), default=0)
    groups, events = {track.group: number for number, track in enumerate(tracks, 1)}, []
    for number, track in enumerate(tracks, 1):
        place = {"pid": groups[track.group], "tid": number}
        for key, name in ("process_name", track.group), ("thread_name", track.name):
            events.append({"ph": "M", "name": key, **place, "args": {"name": name}})
        for start, duration, name, details in track.spans:
            timed = {"ts": (start - origin) / 1e3, "dur": duration / 1e3}
            events.append({"ph": "X", "name": name, **timed, **place, "args": details})
    return events


def _operators(executions: Executions, by_framework: bool) -> list[dict[str, Any]]:
    spent: Counter[tuple[str, str, str]] = Counter()
    for profile, times in executions:
        for row in profile.instructions:
            name = (row.source and row.source.operator) if by_framework else row.hlo_name
            spent[profile.name, name or row.opcode, str(row.source or "")] += round(row.duration * len(times))
    return [
        {"model": model, "operator": name, "source": source, "predicted_engine_ns": nanoseconds}
        for (model, name, source), nanoseconds in spent.most_common()
    ]


def write_tables(plugin: str | os.PathLike[str], tracks: Sequence[Track], executions: Executions) -> None:
    if not (release := releases.selected()).has_tensorboard_plugin:
        warn(
            f"Neuron {release.name} has no TensorBoard plugin to show this profile",
            cause="AWS has ended the plugin",
            fix='Pass profile_type="system", and open the folder with neuron-explorer view -d.',
        )
    tables: dict[str, Any] = {"neuron_trace": {"traceEvents": _trace_events(tracks)}}
    if executions:
        tables["neuron_framework_op"] = _operators(executions, by_framework=True)
        tables["neuron_hlo_op"] = _operators(executions, by_framework=False)
    folder = _run_folder(plugin)
    rank = f"_rank_{os.environ['RANK']}" if os.environ.get("RANK", "").isdecimal() else ""
    for name, table in tables.items():
        with atomic_write(folder / f"{name}{rank}.json") as file:
            file.write(json.dumps(table).encode())
