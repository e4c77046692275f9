"""A plan as one page: the recommendation, throughput and cost against latency, and the table."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from localneuron.analysis import markup
from localneuron.analysis.markup import Markup, tag
from localneuron.analysis.sizing import report
from localneuron.analysis.sizing.report import Rival
from localneuron.analysis.sizing.rows import Sizing
from localneuron.analysis.units import rounded

if TYPE_CHECKING:
    from localneuron.analysis.sizing.planning import Plan

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 540, 330, 52, 38, 12
_MOST_TICKS = 8
_COLOURS = "#2f6fd0 #e08a1e #1f9a86 #cf4f86 #8659c9 #7a9a1f #1aa6d0 #a0643c #c22f2f #808890".split()
_STYLE = """main { max-width: 1320px; }
table { font-size: 13px; }
td:first-child { white-space: nowrap; }
.curve { fill: none; stroke-width: 1.6; }
.rule { stroke: var(--ink); stroke-dasharray: 4 4; }
.chosen { fill: none; stroke: var(--ink); stroke-width: 2; }
.key { display: inline-block; margin-right: 16px; }
.answer { margin-top: 16px; } .answer h2 { margin-top: 0; }
"""


class _Axis:
    """A logarithmic axis."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        self.least, self.most, self.start, self.end = min(values) / 1.25, max(values) * 1.25, start, end

    def at(self, value: float) -> float:
        return round(
            self.start + (self.end - self.start) * math.log(value / self.least, self.most / self.least), 1
        )

    def ticks(self) -> list[float]:
        powers = range(math.floor(math.log10(self.least)), math.ceil(math.log10(self.most)))
        for digits in ((1, 1.5, 2, 3, 4, 5, 7), (1, 2, 5), (1,)):
            ticks = [
                x * 10.0**power
                for power in powers
                for x in digits
                if self.least <= x * 10.0**power <= self.most
            ]
            if len(ticks) <= _MOST_TICKS:
                break
        return ticks


def _latency(row: Sizing) -> float:
    return row.loaded_tpot_ms or row.latency_ms or row.step_ms or 0


def _frontier(rows: Sequence[Sizing]) -> Iterator[Sizing]:
    """Yield the rows that no other beats in both latency and throughput, and the recommended one."""
    most = 0.0
    for row in sorted(rows, key=_latency):
        if row.throughput / row.nodes > most or row.recommended:
            most = max(most, row.throughput / row.nodes)
            yield row


def _label(value: float) -> str:
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value / 1e3:g}k" if value >= 1e4 else f"{value:g}"


def _chart(
    caption: str,
    x_title: str,
    curves: dict[str, list[Sizing]],
    of: Callable[[Sizing], float | None],
    target: float | None,
    levels: dict[str, float],
) -> Markup | None:
    points = {
        colour: [(row, _latency(row), value) for row in rows if (value := of(row))]
        for colour, rows in curves.items()
    }
    if not (every := [point for own in points.values() for point in own]):
        return None
    right, bottom = _WIDTH - _MARGIN, _HEIGHT - _BOTTOM
    across = _Axis([x for _, x, _ in every] + [target] * bool(target), _LEFT, right)  # type: ignore[list-item]
    up = _Axis([y for _, _, y in every] + list(levels.values()), bottom, _MARGIN)
    parts: list[Any] = [tag("text", x_title, x=(_LEFT + right) / 2, y=_HEIGHT - 4, text_anchor="middle")]

    def vertical(value: float, kind: str, text: str, **place: Any) -> list[Markup]:
        x = across.at(value)
        return [
            tag("line", x1=x, x2=x, y1=_MARGIN, y2=bottom, class_=kind),
            tag("text", text, x=x, text_anchor="middle", **place),
        ]

    def horizontal(value: float, kind: str, text: str, **place: Any) -> list[Markup]:
        y = up.at(value)
        return [
            tag("line", x1=_LEFT, x2=right, y1=y, y2=y, class_=kind),
            tag("text", text, y=y, text_anchor="end", **place),
        ]

    parts += [vertical(tick, "grid", _label(tick), y=bottom + 15) for tick in across.ticks()]
    parts += [horizontal(tick, "grid", _label(tick), x=_LEFT - 6, dy=4) for tick in up.ticks()]
    parts += [horizontal(value, "rule", name, x=right, dy=-4) for name, value in levels.items()]
    parts += vertical(target, "rule", "target", y=_MARGIN - 3) if target else []
    for colour, own in reversed(points.items()):  # The best is drawn on top.
        parts.append(
            tag(
                "polyline",
                points=" ".join(f"{across.at(x)},{up.at(y)}" for _, x, y in own),
                stroke=colour,
                class_="curve",
            )
        )
        for row, x, y in own:
            centre = {"cx": across.at(x), "cy": up.at(y)}
            parts.append(
                tag(
                    "circle",
                    tag("title", f"{report.name_of(row)}: {rounded(y)} at {rounded(x)} ms"),
                    r=3.5,
                    fill=colour,
                    **centre,
                )
            )
            parts.append(row.recommended and tag("circle", r=8, class_="chosen", **centre))
    return tag(
        "figure",
        tag("figcaption", caption),
        tag("svg", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=caption),
    )


def _charts(plan: "Plan", rivals: Sequence[Rival]) -> list[Any]:
    rows = report.shown(plan, everything=True)
    if not rows:
        return []
    names = dict(zip(_COLOURS, dict.fromkeys(row.instance for row in rows), strict=False))
    curves = {
        colour: list(_frontier([row for row in rows if row.instance == name]))
        for colour, name in names.items()
    }
    unit, job = rows[0].unit, plan.job
    x_title, target = (
        ("TPOT at full load, ms", job.max_tpot)
        if rows[0].tpot_ms
        else ("step, ms" if job.training else "latency, ms", job.max_ttft)
    )
    speeds, costs = (
        {rival.name: getattr(rival, name) for rival in rivals} for name in ("throughput", "cost_per_million")
    )
    figures = [
        _chart(
            f"Throughput of one instance, {unit}/s",
            x_title,
            curves,
            lambda row: row.throughput / row.nodes,
            target,
            speeds,
        ),
        _chart(
            f"Cost, $ per million {unit}", x_title, curves, lambda row: row.cost_per_million, target, costs
        ),
    ]
    keys = [
        tag("span", tag("span", "● ", style=f"color: {colour}"), name, class_="key")
        for colour, name in names.items()
    ]
    how = "Each point is a degree and a batch size that no other beats. The ring marks the recommended one."
    card = tag(
        "div",
        tag("p", keys),
        tag("div", figures, class_="charts"),
        tag("p", how, class_="soft"),
        class_="card",
    )
    return [tag("h2", "Throughput and cost against latency"), card]


def page(plan: "Plan", model: str, rivals: Sequence[Rival]) -> str:
    rows, (headline, *reasons) = report.shown(plan), report.recommendation(plan, rivals)
    best, every = (report.table(plan, own, rivals) for own in (rows, report.shown(plan, everything=True)))
    notes = [tag("p", note, class_="soft") for note in (*report.notes(plan, rows), *report.price_notes(rows))]
    body: list[Any] = [
        tag("h1", report.title(plan, model)),
        tag("p", report.subtitle(plan), class_="soft"),
        tag("div", tag("h2", headline), [tag("p", reason) for reason in reasons], class_="card answer"),
        _charts(plan, rivals),
        bool(best)
        and [tag("h2", "The best rows"), tag("div", markup.table(best, report.TEXT_COLUMNS), class_="card")],
        notes,
        len(every) > len(best)
        and tag(
            "details",
            tag("summary", "Every row that fits"),
            markup.table(every, report.TEXT_COLUMNS),
            class_="card answer",
        ),
    ]
    return markup.document(f"localneuron size: {model}", body, _STYLE)
