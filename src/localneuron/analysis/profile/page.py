"""A profile as one HTML page, with its data and its timeline's script inside."""

import json
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from localneuron.analysis.markup import Markup, document, table, tag
from localneuron.analysis.units import in_bytes, percent, rounded
from localneuron.errors import Source, code_at
from localneuron.observe.profiles import spans, summary
from localneuron.observe.profiles.ntff import ENGINES, DeviceProfile
from localneuron.observe.profiles.spans import Track

_MOST_ROWS = 50
_HELP = "Drag to zoom, and double-click to see it all. With the keyboard: W and S zoom, A and D move."


def _duration(nanoseconds: float) -> str:
    scale, unit = next(
        (pair for pair in ((1e9, "s"), (1e6, "ms"), (1e3, "µs")) if nanoseconds >= pair[0]), (1, "ns")
    )
    return f"{rounded(nanoseconds / scale)} {unit}"


def _data(tracks: Sequence[Track]) -> Markup:
    """Embed the timeline's data as JSON, storing each distinct name and set of details once."""
    origin = min((track.spans[0].start for track in tracks), default=0)
    kinds: dict[tuple[Any, ...], int] = {}
    rows = [
        {
            "group": track.group,
            "name": track.name,
            "colour": track.kind,
            "starts": [span.start - origin for span in track.spans],
            "durations": [span.duration for span in track.spans],
            "kinds": [kinds.setdefault((s.name, *s.details.items()), len(kinds)) for s in track.spans],
        }
        for track in tracks
    ]
    text = json.dumps({"tracks": rows, "kinds": list(kinds)}, separators=(",", ":"))
    return tag("script", Markup(text.replace("<", r"\u003c")), type="application/json", id="data")


def _timeline(tracks: Sequence[Track]) -> Markup:
    return tag(
        "section",
        tag("input", id="search", type="search", placeholder="Search, or /regex/", aria_label="Search"),
        tag("p", id="status", class_="soft", role="status"),
        tag("div", tag("canvas", id="timeline", tabindex=0, role="img", aria_label="Timeline"), id="frame"),
        tag("p", _HELP, class_="soft"),
        tag("pre", "Click an event for its details.", id="details"),
        _data(tracks),
        class_="card",
    )


def _card(title: str, *content: Any, is_open: bool = False) -> Markup:
    heading = tag("summary", tag("b", title))
    return tag("details", heading, content, class_="card", **({"open": ""} if is_open else {}))


def code_under(source: Source | None, roots: Sequence[Path]) -> str:
    """Read a source line, only from folders that the user named, since a profile can name any file."""
    # No file has such a name, and the system refuses to look for one.
    parts = Path(source.file).parts if source and source.file.isprintable() else ()
    for root in roots:
        for path in (root.joinpath(*parts[skipped:]).resolve() for skipped in range(len(parts))):
            is_inside = path.is_relative_to(root.resolve())
            if source and is_inside and (code := code_at(source._replace(file=str(path)))):
                return code
    return ""


def _lines(profile: DeviceProfile, roots: Sequence[Path]) -> Markup:
    rows = [
        [
            str(line.source or "inputs and outputs"),
            *([code_under(line.source, roots)] if roots else []),
            ENGINES[line.engine],
            _duration(line.nanoseconds),
            f"{line.flops:,}",
            in_bytes(line.hbm_bytes),
        ]
        for line in summary.lines(profile)[:_MOST_ROWS]
    ]
    heads = ["line", *(["code"] if roots else []), "busiest", "engine time", "FLOPs", "HBM traffic"]
    return table([heads, *rows], left=len(heads) - 3)


def _metric(name: str, value: Any) -> str:
    if name.endswith("percent"):
        return percent(value)
    if name.endswith("time"):
        return _duration(value * 1e9)
    if name.endswith("bytes"):
        return in_bytes(value)
    return rounded(value) if isinstance(value, float) else str(value)


def _scratchpad(curve: Sequence[int]) -> Markup | None:
    if not (peak := max(curve, default=0)):
        return None
    steps = "".join(f"V{100 - 100 * nbytes / peak:.1f}h1" for nbytes in curve)
    shape = tag("path", d=f"M0 100{steps}V100z", class_="dma")
    chart = tag("svg", shape, viewBox=f"0 0 {len(curve)} 100", preserveAspectRatio="none", height=100)
    return tag("figure", chart, tag("figcaption", f"Scratchpad over time, up to {in_bytes(peak)}"))


def _page(title: str, lead: str, tracks: Sequence[Track], cards: Any) -> str:
    files = resources.files(__package__)
    style, script = (files.joinpath(name).read_text() for name in ("timeline.css", "timeline.js"))
    body = [tag("header", tag("h1", title), tag("p", lead)), _timeline(tracks), cards]
    return document(f"{title}: neuron-profile", body, style, script)


def of_devices(
    profiles: Sequence[DeviceProfile], roots: Sequence[Path] = (), title: str | None = None
) -> str:
    """Render device profiles. The ranks of a job share one timeline, and the tables describe the first."""
    first, summaries = profiles[0], [summary.summarise(profile) for profile in profiles]
    busiest = ENGINES.get(summaries[0]["bottleneck"], "no engine")
    lead = f"Predicted for {first.target}: {_duration(first.duration)}, in which {busiest} works longest."
    metrics = [[name, *(_metric(name, each.get(name, "")) for each in summaries)] for name in summaries[0]]
    largest = sorted(first.tensors, key=lambda tensor: -tensor.nbytes)[:_MOST_ROWS]
    tensors = [[*tensor[:3], in_bytes(tensor.nbytes)] for tensor in largest]
    memory = [[name, in_bytes(nbytes)] for name, nbytes in first.memory.items()]
    cards = [
        first.error and tag("p", f"The execution failed: {first.error}", class_="card tone error"),
        _card("Layer Summary", _lines(first, roots), is_open=True),
        _card("Summary", table([["metric", *map(spans.place_of, profiles)], *metrics], left=1)),
        tensors and _card("NEFF Nodes", table([["name", "role", "type", "size"], *tensors], left=3)),
        memory and _card("Memory", table([["use", "size"], *memory], left=1), _scratchpad(first.scratchpad)),
        _card("Terminology", table([["metric", "meaning"], *summary.TERMS.items()], left=2)),
    ]
    tracks = [track for each in profiles for track in spans.of_device(each)]
    return _page(title or first.name, lead, tracks, cards)


def _links(links: Mapping[str, str]) -> list[Markup]:
    return [tag("p", tag("a", label, href=path)) for path, label in links.items()]


def of_system(tracks: Sequence[Track], links: Mapping[str, str], title: str | None = None) -> str:
    """Render a system profile. `links` maps the path of each device profile to its label."""
    totals: dict[tuple[str, bool], list[int]] = {}
    for track in tracks:
        for span in track.spans:
            totals.setdefault((span.name, track.kind == "host"), []).append(span.duration)
    rows = [
        [name, "host, measured" if is_host else "device, predicted", f"{len(times):,}", _duration(sum(times))]
        for (name, is_host), times in sorted(totals.items(), key=lambda item: -sum(item[1]))[:_MOST_ROWS]
    ]
    lead = "Calls are timed on this host, and the device's time is predicted."
    cards = [
        _card("Summary", table([["event", "clock", "count", "time"], *rows], left=2), is_open=True),
        links and _card("Device Profiles", _links(links), is_open=True),
    ]
    return _page(title or "System profile", lead, tracks, cards)


def of_list(links: Mapping[str, str]) -> str:
    empty = tag("p", "None yet. Add one with: neuron-profile view -n NEFF -s NTFF --ingest-only")
    return document("Profiles", [tag("h1", "Profiles"), tag("div", _links(links) or empty, class_="card")])
