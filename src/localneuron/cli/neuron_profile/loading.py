"""Find and read the profiles that `view` was given."""

import argparse
import hashlib
import re
import sys
from pathlib import Path
from typing import NamedTuple

from localneuron.compiler.neff import header
from localneuron.errors import InputError
from localneuron.observe.profiles import ntff, trace
from localneuron.observe.profiles.ntff import DeviceProfile
from localneuron.settings import observing
from localneuron.settings.declare import index_ranges


class Loaded(NamedTuple):
    devices: list[DeviceProfile]
    traces: list[trace.Trace]
    is_inspection: bool  # Its device profiles are of several models, and not the ranks of one.


def bucket(prefix: str, content: object) -> str:
    return f"{prefix}_{hashlib.sha1(repr(content).encode(), usedforsecurity=False).hexdigest()}"


def _neff_id(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return ntff.neff_id(file.read(header.SIZE))
    except OSError as error:
        raise InputError(f"Cannot read the NEFF {path}", cause=str(error.strerror)) from None


def _device(path: Path, neff_path: str | None) -> DeviceProfile:
    profile = ntff.read(path)
    if neff_path and profile.neff not in ("", _neff_id(neff_path)):
        raise InputError(
            f"The profile {path} belongs to another NEFF",
            cause=f"it was captured from {profile.name!r:.200} ({profile.neff:.32}), not from {neff_path}",
            fix="Give that NEFF, or capture this one's profile.",
        )
    return profile


def _filtered(traces: list[trace.Trace], args: argparse.Namespace) -> list[trace.Trace]:
    cores, types, instances = (
        args.system_trace_filter_neuron_core,
        args.system_trace_filter_event_type,
        args.system_trace_filter_instance_id,
    )
    try:
        ranges = index_ranges(cores) if cores else ()
        wanted = trace.types_named(observing.event_names(types)) if types else trace.TYPES
    except ValueError as error:
        raise InputError("Invalid filter", cause=str(error)) from None

    def passes(event: trace.Event) -> bool:
        return event.type in wanted and (not ranges or any(event.core in ids for ids in ranges))

    kept = (t for t in traces if not instances or t.instance_id in instances.replace(" ", "").split(","))
    return [each._replace(events=list(filter(passes, each.events))) for each in kept]


def _in_order(path: Path) -> list[str]:
    return [part.zfill(24) for part in re.split(r"(\d+)", str(path))]


def load(args: argparse.Namespace) -> Loaded:
    if args.session_file:
        return Loaded([_device(Path(args.session_file), args.neff_path)], [], False)
    root = Path(args.session_dir)
    paths = sorted([*root.glob("*.ntff"), *root.glob("*_pid_*/*.ntff")], key=_in_order)
    folders = [path.parent for path in sorted([*root.glob(trace.EVENTS), *root.glob(f"*/{trace.EVENTS}")])]
    if not paths and not folders:
        cause = "it holds no NTFF and no system profile" if root.is_dir() else "there is no such folder"
        raise InputError(f"No profile in {root}", cause=cause)
    is_inspection = bool(folders) or any("_instid_" in path.name for path in paths)
    devices = [] if args.ignore_device_profile else paths
    traces = [] if args.ignore_system_profile else list(map(trace.read, folders))
    for each in traces:
        if each.is_full:
            name = observing.RT_INSPECT_MAX_EVENTS.name
            print(f"Warning: PID {each.pid} reached {name}, and dropped later events.", file=sys.stderr)
    neff = None if is_inspection else args.neff_path
    loaded = Loaded([_device(path, neff) for path in devices], _filtered(traces, args), is_inspection)
    if not loaded.devices and not loaded.traces:
        raise InputError(f"No profile in {root}", cause="the options leave out all that it holds")
    return loaded
