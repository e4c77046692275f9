"""The report as one HTML page, which holds no script and loads nothing."""

import shlex
from typing import Any

from localneuron.analysis.check import budgets, charts, text, verdict
from localneuron.analysis.check.markup import Markup, document, table, tag
from localneuron.analysis.check.summary import Report
from localneuron.analysis.units import counted, in_bytes, percent, rounded

_MOST_GRAPHS, _MOST_ROWS = 12, 8
_TONES = {"pass": "pass", "warnings": "warning", "accepted": "warning", "idle": "note"}


def _finding(finding: dict[str, Any]) -> Markup:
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
    return _figure("Drift by layer", charts.drift(measured), caption)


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
            "Memory", charts.memory(profile), f"Held throughout (blue) and scratchpad (orange): {parts}."
        ),
        _figure(
            "Engine timeline", charts.timeline(profile), "The share of the time for which each engine works."
        ),
        _figure(
            "Roofline",
            charts.roofline(profile, instance),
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


def _section(title: str, *content: Any) -> Markup:
    return tag("section", tag("h2", title), content)


def _body(report: Report) -> list[Any]:
    (word, sentence), instance = text.headline(report), report["instances"][0]
    graphs = [graph for graph in report["graphs"] if graph["profile"]][:_MOST_GRAPHS]
    recompiles = [[each["graph"], each["cause"], text.place(each["source"])] for each in report["recompiles"]]
    cores = ", ".join(f"core {each['core']} {in_bytes(each['peak_bytes'])}" for each in report["cores"])
    notes = [f"Peak memory in this run: {cores}."] * (len(report["cores"]) > 1) + text.caveats(report)
    header = tag(
        "header",
        tag("code", f"localneuron check -- {shlex.join(report['command'])}", class_="soft"),
        tag("h1", tag("span", word, class_="tone"), " ", sentence),
        tag("p", text.unchecked(report)),
        tag("p", " · ".join(text.facts(report)), class_="soft"),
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
        report["findings"] and _section("Findings", [_finding(finding) for finding in report["findings"]]),
        report.get("accepted")
        and _section("Accepted by the baseline", [_finding(finding) for finding in report["accepted"]]),
        _section(
            "Predicted on each instance",
            tag("div", instances, [tag("p", n, class_="soft") for n in notes], class_="card"),
        ),
        graphs
        and _section(
            f"Graphs, as predicted for {instance['instance']}",
            [_graph(g, instance, g is graphs[0]) for g in graphs],
        ),
        recompiles
        and _section(
            "Recompiles", tag("div", table([["graph", "cause", "at"], *recompiles], left=3), class_="card")
        ),
        tag(
            "p",
            f"localneuron {report['localneuron']}. Times and memory are predictions, not measurements.",
            class_="soft",
        ),
    ]


def render(report: Report) -> str:
    return document(f"{text.headline(report)[0]}: localneuron check", _body(report))
