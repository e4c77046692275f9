"""The report as one HTML page with inline SVG charts. The page holds no script and loads nothing."""

import math
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from localneuron.analysis.check import budgets, text, verdict
from localneuron.analysis.check.summary import Report
from localneuron.analysis.check.text import innermost_place
from localneuron.analysis.markup import Markup, document, table, tag
from localneuron.analysis.units import counted, in_bytes, percent, rounded

_WIDTH, _HEIGHT = 520, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 74, 500, 14, 188
_SMALLEST_ERROR, _LARGEST_ERROR = 1e-5, 10.0

Scale = Callable[[float], float]
Ticks = Sequence[tuple[float, str]]  # Each position on the page, with its label.
_MOST_GRAPHS, _MOST_ROWS = 12, 8
_TONES = {"pass": "pass", "warnings": "warning", "accepted": "warning", "idle": "note"}


def _linear(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: round(start + (end - start) * (value - low) / ((high - low) or 1), 1)


def _logarithmic(low: float, high: float, start: float, end: float) -> Scale:
    scale = _linear(math.log(low), math.log(high), start, end)
    return lambda value: scale(math.log(min(max(value, low), high)))


def _chart(
    label: str, x_title: str, x_ticks: Ticks, y_ticks: Ticks, *marks: Any, grid: bool = True
) -> Markup:
    return tag(
        "svg",
        [tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, class_="grid") for y, _ in y_ticks if grid],
        [tag("text", text, x=_LEFT - 8, y=y + 4, text_anchor="end") for y, text in y_ticks],
        [tag("text", text, x=x, y=_BOTTOM + 17, text_anchor="middle") for x, text in x_ticks],
        tag("text", x_title, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 5, text_anchor="middle"),
        *marks,
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label=label,
    )


def _time_ticks(ms: float) -> Ticks:
    x = _linear(0, 4, _LEFT, _RIGHT)
    return [(x(i), rounded(ms * i / 4)) for i in range(5)]


def _area(values: Sequence[float], y: Scale, kind: str) -> Markup:
    x = _linear(0, len(values), _LEFT, _RIGHT)
    steps = "".join(f"V{y(value)}H{x(i + 1)}" for i, value in enumerate(values))
    return tag("path", d=f"M{_LEFT},{y(0)}{steps}V{y(0)}Z", class_=kind)


def _memory_chart(profile: dict[str, Any]) -> Markup:
    curve = profile["memory_curve"]
    step = 2 ** math.ceil(math.log2(max(curve) * 1.05 / 4))
    y = _linear(0, 4 * step, _BOTTOM, _TOP)
    ticks = [(y(i * step), in_bytes(i * step)) for i in range(5)]
    held = profile["hbm_bytes"] - profile["hbm_categories"]["scratchpad"]
    marks = _area(curve, y, "scalar"), _area([held], y, "tensor")
    return _chart("Memory curve", "ms into one execution", _time_ticks(profile["device_ms"]), ticks, *marks)


def _lanes_chart(label: str, lanes: Sequence[tuple[str, str, Sequence[float]]], ms: float) -> Markup:
    """Draw a row for each lane's name, engine and busy shares."""
    height = (_BOTTOM - _TOP) / len(lanes)
    marks, ticks = [], []
    for row, (name, engine, shares) in enumerate(lanes, 1):
        base = _TOP + row * height
        y = _linear(0, 1, base, base - height + 6)
        marks += [_area([1], y, "track"), _area(shares, y, engine)]
        ticks.append((base - height / 2 + 3, name))
    return _chart(label, "ms into one execution", _time_ticks(ms), ticks, marks, grid=False)


def _timeline_chart(profile: dict[str, Any]) -> Markup:
    lanes = [(x, x, shares) for x, shares in profile["timeline"].items() if x != "collectives" or any(shares)]
    return _lanes_chart("Engine timeline", lanes, profile["device_ms"])


def _roofline_chart(profile: dict[str, Any], instance: dict[str, Any]) -> Markup:
    peak, bandwidth = instance["peak_flops"], instance["peak_hbm_bytes_per_second"]
    x, y = _logarithmic(0.1, 1e4, _LEFT, _RIGHT), _logarithmic(1e10, 3e14, _BOTTOM, _TOP)
    roof = f"M{x(0.1)},{y(0.1 * bandwidth)}L{x(peak / bandwidth)},{y(peak)}H{_RIGHT}"
    dots = [
        tag(
            "circle",
            tag("title", f"{layer['name']}: {rounded(layer['ms'])} ms, bound by {layer['bound']}"),
            cx=x(layer["flops"] / max(layer["hbm_bytes"], 1)),
            cy=y(layer["flops"] / layer["ms"] * 1e3),
            r=round(3 + 9 * math.sqrt(layer["ms"] / profile["device_ms"]), 1),
            class_=f"dot {layer['bound']}",
        )
        for layer in profile["layers"]
        if layer["flops"] and layer["ms"]
    ]
    x_ticks = [(x(10.0**power), f"{10.0**power:,g}") for power in range(-1, 5)]
    y_ticks = [(y(10.0**power), f"{10.0 ** (power - 12):g} TF/s") for power in range(10, 15)]
    return _chart(
        "Roofline",
        "FLOPs for each byte of HBM traffic",
        x_ticks,
        y_ticks,
        tag("path", d=roof, class_="roof"),
        dots,
    )


def _drift_chart(measured: dict[str, Any]) -> Markup:
    layers = measured["layers"]
    x, y = (
        _linear(0, len(layers), _LEFT, _RIGHT),
        _logarithmic(_SMALLEST_ERROR, _LARGEST_ERROR, _BOTTOM, _TOP),
    )
    width = (_RIGHT - _LEFT) / len(layers)
    bars = []
    for position, layer in enumerate(layers):
        top = min(y(_LARGEST_ERROR if layer["error"] is None else layer["error"]), _BOTTOM - 1)
        title = tag("title", f"{innermost_place(layer['source'])}: {percent(layer['error'])}")
        kind = "culprit" if position == measured["culprit"] else "tensor"
        size = {"width": round(width * 0.8, 2), "height": round(_BOTTOM - top, 1)}
        bars.append(tag("rect", title, x=x(position + 0.1), y=top, **size, class_=kind))
    x_ticks = [(x(i + 0.5), str(i + 1)) for i in range(0, len(layers), math.ceil(len(layers) / 8))]
    y_ticks = [(y(10.0**power), f"{10.0 ** (power + 2):,g}%") for power in range(-5, 2)]
    return _chart("Drift by layer", "layers, in the order that they run", x_ticks, y_ticks, bars)


def finding_card(finding: dict[str, Any]) -> Markup:
    source = finding["source"]
    return tag(
        "article",
        tag("h3", tag("span", finding["severity"], class_="tone"), text.title_of(finding)),
        [
            [tag("code", text.place(line), class_="soft"), line["code"] and tag("pre", line["code"])]
            for line in (source, source and source.get("library"))
            if line
        ],
        [
            tag("p", tag("b", f"{label.title()}: "), finding[label])
            for label in ("cause", "fix")
            if finding[label]
        ],
        class_=f"card {finding['severity']}",
    )


def _figure(title: str, chart: Markup | None, caption: str) -> Markup:
    return tag("figure", tag("h3", title), chart, tag("figcaption", caption))


def _drift(measured: dict[str, Any] | None) -> Markup:
    if not measured:
        return _figure("Drift by layer", None, "The numerics of this graph were not checked.")
    caption = f"Relative error against fp32. That of the result is {percent(measured['error'])}."
    if measured["culprit"] is not None:
        culprit = text.innermost_place(measured["layers"][measured["culprit"]]["source"])
        caption += f" It grows out of line at {culprit} (red)."
    return _figure("Drift by layer", _drift_chart(measured), caption)


def _graph(graph: dict[str, Any], instance: dict[str, Any], is_open: bool) -> Markup:
    profile = graph["profile"]
    parts = ", ".join(f"{name} {in_bytes(n)}" for name, n in profile["hbm_categories"].items() if n)
    layers = [
        [
            text.innermost_place(layer["source"]) or layer["name"],
            layer["bound"],
            rounded(layer["ms"]),
            f"{layer['ms'] / profile['device_ms']:.0%}",
        ]
        for layer in profile["layers"][:_MOST_ROWS]
    ]
    tensors = [
        [
            tensor["name"] or tensor["role"],
            tensor["type"],
            text.innermost_place(tensor["source"]),
            in_bytes(tensor["bytes"]),
        ]
        for tensor in profile["largest"][:_MOST_ROWS]
    ]
    about = f"{rounded(profile['device_ms'])} ms on the device, bound by {profile['bound']}; "
    about += f"{counted(graph['executions'], 'execution')}; about {graph['instructions']:,} instructions"
    figures = (
        _figure(
            "Memory", _memory_chart(profile), f"Held throughout (blue) and scratchpad (orange): {parts}."
        ),
        _figure(
            "Engine timeline", _timeline_chart(profile), "The share of the time for which each engine works."
        ),
        _figure(
            "Roofline",
            _roofline_chart(profile, instance),
            "A dot for each layer with a matmul, sized by its time and coloured by its busiest engine.",
        ),
        _drift(graph["drift"]),
    )
    return tag(
        "details",
        tag("summary", tag("b", graph["name"]), tag("span", f" {about}", class_="soft")),
        tag("div", figures, class_="charts"),
        tag("h3", "Slowest layers"),
        table([["layer", "bound by", "ms", "share"], *layers], left=2),
        tag("h3", "Largest tensors"),
        table([["tensor", "type", "at", "size"], *tensors], left=3),
        class_="card",
        **({"open": ""} if is_open else {}),
    )


def _kernel(kernel: dict[str, Any], is_open: bool) -> Markup:
    (time, *facts), lines = text.kernel_facts(kernel), text.busiest_lines(kernel, _MOST_ROWS)
    lanes = [(f"line {(x['source'] or {}).get('line', '?')}", engine, x["timeline"]) for engine, x in lines]
    rows = [
        [
            engine,
            text.place(x["source"]),
            (x["source"] or {}).get("code", ""),
            f"{x['instructions']:,}",
            rounded(x["ms"]),
            f"{x['ms'] / kernel['ms']:.0%}",
        ]
        for engine, x in lines
    ]
    caption = "When each source line keeps an engine busy, coloured by that engine."
    chart = lanes and _figure(
        "Timeline by line", _lanes_chart("Kernel timeline", lanes, kernel["ms"]), caption
    )
    return tag(
        "details",
        tag("summary", tag("b", kernel["name"]), tag("span", f" {time}", class_="soft")),
        [tag("p", fact) for fact in (f"inputs: {', '.join(kernel['inputs'])}", *facts)],
        tag("div", chart, class_="charts"),
        table([["engine", "line", "code", "instructions", "ms", "share"], *rows], left=3),
        class_="card",
        **({"open": ""} if is_open else {}),
    )


def section(title: str, *content: Any) -> Markup:
    return tag("section", tag("h2", title), content)


def _body(report: Report) -> list[Any]:
    (word, sentence), instance = text.headline(report), report["instances"][0]
    graphs = [graph for graph in report["graphs"] if graph["profile"]][:_MOST_GRAPHS]
    kernels = report.get("kernels", [])[:_MOST_GRAPHS]
    recompiles = [[each["graph"], each["cause"], text.place(each["source"])] for each in report["recompiles"]]
    skipped = [[each["path"], f"not {each['change']}"] for each in report.get("skipped_changes", ())]
    cores = ", ".join(f"core {each['core']} {in_bytes(each['peak_bytes'])}" for each in report["cores"])
    notes = [f"Peak memory in this run: {cores}."] * (len(report["cores"]) > 1) + text.caveats(report)
    header = tag(
        "header",
        tag("code", f"localneuron check -- {shlex.join(report['command'])}", class_="soft"),
        tag("h1", tag("span", word, class_="tone"), " ", sentence),
        tag("p", text.unchecked(report)),
        tag("p", " · ".join([text.setting(report), *text.facts(report)]), class_="soft"),
        [
            tag("p", budgets.describe(row), class_=f"tone {'pass' if row['is_met'] else 'error'}")
            for row in report["budgets"]
        ],
        class_=_TONES.get(report["verdict"], "warning" if word == verdict.UNKNOWN else "error"),
    )
    instances = [
        table(rows, left=1) for rows in (text.instance_table(report), text.generation_table(report)) if rows
    ]
    return [
        header,
        report["findings"] and section("Findings", [finding_card(finding) for finding in report["findings"]]),
        report.get("accepted")
        and section("Accepted by the baseline", [finding_card(finding) for finding in report["accepted"]]),
        section(
            "Predicted on each instance",
            tag("div", instances, [tag("p", n, class_="soft") for n in notes], class_="card"),
        ),
        kernels
        and section(
            f"Kernels, as predicted for {instance['instance']}",
            [_kernel(x, x is kernels[0]) for x in kernels],
        ),
        graphs
        and section(
            f"Graphs, as predicted for {instance['instance']}",
            [_graph(g, instance, g is graphs[0]) for g in graphs],
        ),
        recompiles
        and section(
            "Recompiles", tag("div", table([["graph", "cause", "at"], *recompiles], left=3), class_="card")
        ),
        skipped
        and section(
            "File changes that this dry run skipped",
            tag("div", table([["path", "change"], *skipped], left=2), class_="card"),
        ),
        tag(
            "p",
            f"localneuron {report['localneuron']}. Times and memory are predictions, not measurements.",
            class_="soft",
        ),
    ]


def render(report: Report) -> str:
    return document(f"{text.headline(report)[0]}: localneuron check", _body(report))
