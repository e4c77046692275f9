"""`view` and `recommend`: read the profiles, and then serve, print or export them."""

import argparse
import json
import re
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from localneuron import differences
from localneuron.analysis.profile import advice, page
from localneuron.analysis.units import columns
from localneuron.cli.command import add_address_arguments
from localneuron.cli.neuron_profile import exporting, server
from localneuron.cli.neuron_profile.exporting import bucket
from localneuron.compiler.neff import header
from localneuron.errors import InputError
from localneuron.files import atomic_write
from localneuron.observe.profiles import ntff, spans, summary, trace
from localneuron.observe.profiles.capture import model_number
from localneuron.observe.profiles.ntff import DeviceProfile
from localneuron.runtime_log import printable
from localneuron.settings import observing
from localneuron.settings.declare import index_ranges

differences.Harmless(
    "`neuron-profile view` has no InfluxDB, so it ignores `--db-endpoint` and `--db-org`.", "manual"
)
differences.Harmless(
    "A profile always shows DMA rows and the scratchpad, with or without `--enable-dge-notifs` and "
    "`--enable-memory-tracker`. It holds no dependencies for `--show-perfetto-flows`.",
    "manual",
)

differences.Harmless(
    "`neuron-explorer recommend` applies rules of its own to the profile, and sends nothing to Bedrock.",
    "manual",
)

_FORMATS = ("db", "summary-text", "summary-json", "json", "parquet", "perfetto", "html")
_SUFFIXES = {"json": "json", "perfetto": "pftrace", "html": "html"}


class Loaded(NamedTuple):
    devices: list[DeviceProfile]
    traces: list[trace.Trace]
    is_inspection: bool  # Its device profiles are of several models, and not the ranks of one.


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


def _load(args: argparse.Namespace) -> Loaded:
    if args.session_file:
        return Loaded([_device(Path(args.session_file), args.neff_path)], [], False)
    root = Path(args.session_dir)
    # A process has a folder, in which each session of `torch.profiler` has one more.
    is_process = "_pid_" in root.absolute().name
    places = "", "*/" if is_process else "*_pid_*/", "*_pid_*/*/"
    paths = sorted((path for place in places for path in root.glob(f"{place}*.ntff")), key=_in_order)
    found = (path for place in ("", "*/", places[-1]) for path in root.glob(f"{place}{trace.EVENTS}"))
    folders = [path.parent for path in sorted(found)]
    if not paths and not folders:
        cause = "it holds no NTFF and no system profile" if root.is_dir() else "there is no such folder"
        raise InputError(f"No profile in {root}", cause=cause)
    is_inspection = bool(folders) or any(re.search("_instid_|_session_", path.name) for path in paths)
    devices = [] if args.ignore_device_profile else paths
    traces = [] if args.ignore_system_profile else list(map(trace.read, folders))
    for each in traces:
        if each.is_full:
            name = observing.RT_INSPECT_MAX_EVENTS.name
            print(f"Warning: PID {each.pid} reached {name}, and dropped later events.", file=sys.stderr)
        if each.has_wrapped:
            name = observing.RT_INSPECT_EVENTS_PER_CORE.name
            print(f"Warning: PID {each.pid} reached {name}, and dropped earlier events.", file=sys.stderr)
    neff = None if is_inspection else args.neff_path
    loaded = Loaded([_device(path, neff) for path in devices], _filtered(traces, args), is_inspection)
    if not loaded.devices and not loaded.traces:
        raise InputError(f"No profile in {root}", cause="the options leave out all that it holds")
    return loaded


def _groupings(text: str) -> list[str]:
    if not set(keys := text.replace(" ", "").split(",")) <= set(spans.GROUPINGS):
        raise argparse.ArgumentTypeError(f"{text!r} is no list of {', '.join(spans.GROUPINGS)}")
    return keys


def _bucket_name(text: str) -> str:
    if not re.fullmatch(server.BUCKET, text):
        raise argparse.ArgumentTypeError(f"{text!r} is not 1 to 100 letters, digits, dots, _ and -")
    return text


def _add_source_roots(parser: argparse.ArgumentParser) -> None:
    names = "--framework-source-root", "--nki-source-root"
    parser.add_argument(*names, action="append", type=Path, default=[], dest="roots")


def add_recommend_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--neff-path", help="the NEFF that the profile must be of")
    parser.add_argument("-s", "--session-file", type=Path, required=True, help="an NTFF")
    _add_source_roots(parser)


def recommend(args: argparse.Namespace) -> int:
    lines = advice.as_markdown(_device(args.session_file, args.neff_path), args.roots)
    print("\n".join(map(printable, lines)))
    return 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, source = parser.add_argument, parser.add_mutually_exclusive_group()
    add("-n", "--neff-path", help="the NEFF that the profile must be of")
    source.add_argument("-s", "--session-file", help="an NTFF")
    source.add_argument("-d", "--session-dir", help="a folder of workers' NTFFs, or one that inspect wrote")
    add("--output-format", type=str.lower, choices=_FORMATS, default="db", help="db serves the web view")
    add("--output-file", help="for parquet, a folder")
    add("--data-path", help="where profiles are stored (default: the state folder)")
    add("--ingest-only", action="store_true", help="store the page, for a server that was given no profile")
    add("--db-bucket", type=_bucket_name, help="the profile's name in its address")
    add("--display-name", help="the page's title (default: the NEFF's name)")
    add("--force", action="store_true", help="replace a stored profile of that name")
    add_address_arguments(parser, 3001)
    add("--terminology", action="store_true", help="explain the summary's metrics")
    _add_source_roots(parser)
    for kind in ("device", "system"):
        add(f"--ignore-{kind}-profile", action="store_true")
    for what in ("neuron-core", "event-type", "instance-id"):
        add(f"--system-trace-filter-{what}", metavar="LIST")
    add("--system-trace-primary-group", type=_groupings, default=spans.PRIMARY, metavar="LIST")
    add("--system-trace-secondary-group", type=_groupings, default=spans.SECONDARY, metavar="LIST")
    for option in ("--db-endpoint", "--db-org"):
        add(option, help="no effect: there is no InfluxDB")
    add("--enable-memory-tracker", action="store_true", help="no effect: the scratchpad is always shown")
    add("--show-perfetto-flows", action="store_true", help="no effect: a profile has no dependencies")


def run(args: argparse.Namespace) -> int:
    if args.terminology:
        print("\n".join(columns(list(summary.TERMS.items()), left=2)))
        return 0
    if not (args.session_file or args.session_dir):
        if args.neff_path or args.ingest_only or args.output_format != "db":
            raise InputError("No profile was given", cause="neither -s nor -d names one")
        return server.serve(args, None, "View a list of profiles", "/")
    loaded = _load(args)
    if args.output_format == "parquet" or (
        args.output_format == "db" and args.is_explorer and args.output_file
    ):
        _write_tables(args, loaded)
        return 0
    if args.output_format == "db":
        return _show(args, loaded)
    if args.output_format in _SUFFIXES:
        _export(args, loaded)
        return 0
    tables = exporting.summaries(loaded.devices, loaded.traces)
    text = json.dumps(tables, indent=2) if args.output_format == "summary-json" else exporting.as_text(tables)
    if args.output_file:
        _write(Path(args.output_file), [f"{text}\n".encode()])
    else:
        print(text)
    return 0


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    with atomic_write(path) as file:
        file.writelines(chunks)
    print(f"Wrote {path}")


def _models(loaded: Loaded) -> dict[int, DeviceProfile]:
    """Pick one profile for each model, since a NEFF's profile is the same on every core."""

    def number(profile: DeviceProfile) -> int:
        """A session's profile is of no one NEFF, and has a name of its own."""
        return model_number(profile.neff) or zlib.crc32(_encoded(profile.name))

    return {number(profile): profile for profile in reversed(loaded.devices)}


def _write_tables(args: argparse.Namespace, loaded: Loaded) -> None:
    from localneuron.cli.neuron_profile import parquet

    if loaded.is_inspection:
        devices = {f"device_profile_model_{number}": each for number, each in _models(loaded).items()}
    else:
        devices = {f"device_profile_{index}": each for index, each in enumerate(loaded.devices)}
    name = args.display_name or Path(args.session_file or args.session_dir).resolve().stem
    stored = f"global/{name.replace('/', '_')}@latest"
    folder = Path(args.output_file or server.profiles_folder(args.data_path) / stored)
    parquet.write(folder, devices, loaded.traces)
    print(f"Wrote {printable(str(folder))}")


def _tracks(args: argparse.Namespace, loaded: Loaded) -> list[spans.Track]:
    return spans.of_system(loaded.traces, args.system_trace_primary_group, args.system_trace_secondary_group)


def _encoded(html: str) -> bytes:
    return html.encode(errors="backslashreplace")


def _export(args: argparse.Namespace, loaded: Loaded) -> None:
    def of_devices(profiles: list[DeviceProfile]) -> Iterable[bytes]:
        if suffix == "html":
            return [_encoded(page.of_devices(profiles, args.roots, args.display_name))]
        return (exporting.device_json if suffix == "json" else exporting.device_perfetto)(profiles)

    suffix = _SUFFIXES[args.output_format]
    if not loaded.is_inspection:
        return _write(Path(args.output_file or f"ntff.{suffix}"), of_devices(loaded.devices))
    path, links = Path(args.output_file or f"system_profile.{suffix}"), {}
    for number, profile in _models(loaded).items():
        links[name := f"device_profile_model_{number}.{suffix}"] = profile.name
        _write(path.parent / name, of_devices([profile]))
    if loaded.traces and suffix == "json":
        _write(path, exporting.system_json(loaded.traces))
    elif loaded.traces and suffix == "html":
        _write(path, [_encoded(page.of_system(_tracks(args, loaded), links, args.display_name))])
    elif loaded.traces:
        _write(path, exporting.system_perfetto(loaded.traces, _tracks(args, loaded)))


def _show(args: argparse.Namespace, loaded: Loaded) -> int:
    pages: dict[str, bytes] = {}
    if loaded.is_inspection:
        links = {}
        for number, profile in _models(loaded).items():
            html = page.of_devices([profile], args.roots)
            pages[name := bucket("n", html)] = _encoded(html)
            links[f"/profile/{name}"] = f"{profile.name} (model {number})"
        html = page.of_system(_tracks(args, loaded), links, args.display_name)
    else:
        html = page.of_devices(loaded.devices, args.roots, args.display_name)
    name = args.db_bucket or bucket("p" if args.session_dir else "n", html)
    pages[name] = _encoded(html)
    if args.is_explorer and (args.ingest_only or args.data_path):
        _write_tables(args, loaded)
    if args.ingest_only:
        server.store(server.profiles_folder(args.data_path), pages, args.force)
        link = f" at http://localhost:{args.port}/profile/{name}" * args.is_explorer
        print(f'Profile "{name}" is ready to view{link}')
        return 0
    route = "profile_cc" if args.session_dir and not loaded.is_inspection else "profile"
    return server.serve(args, pages, "View profile", f"/{route}/{name}")
