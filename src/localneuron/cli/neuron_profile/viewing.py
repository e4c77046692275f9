"""`neuron-profile view`."""

import argparse
import json
import re
from collections.abc import Iterable
from pathlib import Path

from localneuron import differences
from localneuron.analysis.profile import page
from localneuron.analysis.units import columns
from localneuron.cli.neuron_profile import exporting, loading, server
from localneuron.cli.neuron_profile.loading import Loaded, bucket
from localneuron.cli.serving import add_address_arguments
from localneuron.errors import InputError
from localneuron.files import atomic_write
from localneuron.observe.profiles import spans, summary
from localneuron.observe.profiles.capture import model_number
from localneuron.observe.profiles.ntff import DeviceProfile

differences.Harmless(
    "`neuron-profile view` has no InfluxDB, so it ignores `--db-endpoint` and `--db-org`.",
    "manual",
)
differences.Harmless(
    "A profile always shows DMA rows and the scratchpad, with or without `--enable-dge-notifs` and "
    "`--enable-memory-tracker`. It holds no dependencies for `--show-perfetto-flows`.",
    "manual",
)

_FORMATS = ("db", "summary-text", "summary-json", "json", "perfetto", "html")
_SUFFIXES = {"json": "json", "perfetto": "pftrace", "html": "html"}


def _groupings(text: str) -> list[str]:
    if not set(keys := text.replace(" ", "").split(",")) <= set(spans.GROUPINGS):
        raise argparse.ArgumentTypeError(f"{text!r} is no list of {', '.join(spans.GROUPINGS)}")
    return keys


def _bucket_name(text: str) -> str:
    if not re.fullmatch(server.BUCKET, text):
        raise argparse.ArgumentTypeError(f"{text!r} is not 1 to 100 letters, digits, dots, _ and -")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, source = parser.add_argument, parser.add_mutually_exclusive_group()
    add("-n", "--neff-path", help="the NEFF that the profile must be of")
    source.add_argument("-s", "--session-file", help="an NTFF")
    source.add_argument("-d", "--session-dir", help="a folder of workers' NTFFs, or one that inspect wrote")
    add("--output-format", type=str.lower, choices=_FORMATS, default="db", help="db serves the web view")
    add("--output-file")
    add("--ingest-only", action="store_true", help="store the page, for a server that was given no profile")
    add("--db-bucket", type=_bucket_name, help="the profile's name in its address")
    add("--display-name", help="the page's title (default: the NEFF's name)")
    add("--force", action="store_true", help="replace a stored profile of that name")
    add_address_arguments(parser, 3001)
    add("--terminology", action="store_true", help="explain the summary's metrics")
    add("--framework-source-root", "--nki-source-root", action="append", type=Path, default=[], dest="roots")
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
    loaded = loading.load(args)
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
    """A NEFF's profile is the same on every core, so the first stands for them all."""
    return {model_number(profile.neff): profile for profile in reversed(loaded.devices)}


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
    if args.ingest_only:
        server.store(pages, args.force)
        print(f'Profile "{name}" is ready to view')
        return 0
    route = "profile_cc" if args.session_dir and not loaded.is_inspection else "profile"
    return server.serve(args, pages, "View profile", f"/{route}/{name}")
