"""Render the upgrade report for a terminal or a ticket. The page uses the same words."""

import shlex
from collections.abc import Callable, Iterator
from typing import Any

from localneuron.analysis.check import annotations, budgets, text
from localneuron.analysis.check.upgrade import Upgrade
from localneuron.analysis.units import columns, counted, in_bytes, percent, rounded
from localneuron.runtime_log import printable

_MOST_LISTED = 10
_SENTENCES = {
    "breaks": "Moving from Neuron {0} to {1} breaks this job.",
    "fails-both": "This job fails under both Neuron {0} and {1}.",
    "leaves-device": "The job uses the device under Neuron {0}, and runs nothing on it under {1}.",
    "unknown": "localneuron cannot say whether this job survives the move from Neuron {0} to {1}.",
    "idle": "The command compiled no graph under Neuron {0} or {1}.",
    "loads": "The job's saved models run under Neuron {1}. It compiled none, so that compiler is untried.",
    "mends": "This job fails under Neuron {0}, and runs under {1}.",
    "passes": "Nothing stands in the way of moving from Neuron {0} to {1}.",
}
_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "drift": ("error against fp32", percent),
    "hbm_bytes": ("peak memory of a core", in_bytes),
    "ms": ("ms per {unit}", rounded),
    "throughput": ("{throughput_unit}/s", rounded),
    "cost_per_million": ("$ per million {throughput_unit}", rounded),
    "ttft_ms": ("TTFT ms", rounded),
    "tpot_ms": ("TPOT ms", rounded),
    "graphs": ("graphs", str),
    "recompiles": ("recompiles", str),
    "fallbacks": ("fallbacks", str),
}
_GROUPS = {"ended": "No longer supported", "removed": "Names that are gone"}
_SMALLEST_CHANGE, _NOTABLE_CHANGE = 0.005, 0.1
_COSTS = {"ms": "time", "hbm_bytes": "memory"}


def _change(before: float | None, after: float | None) -> str:
    if before is None or after is None:
        return ""
    if abs(after - before) <= _SMALLEST_CHANGE * before:
        return "same"
    if not before or not 0.01 < after / before < 100:
        return "higher" if after > before else "lower"
    return f"{after / before - 1:+.0%}" if after < 2 * before else f"{after / before:.1f}x"


def headline(report: Upgrade) -> tuple[str, str]:
    sentence = _SENTENCES[report["verdict"]].format(*report["releases"])
    if report["verdict"] == "passes":
        warnings = sum(finding["severity"] == "warning" for finding in report["new_findings"])
        sentence += f" It brings {counted(warnings, 'new warning')}." * bool(warnings)
        for name, noun in _COSTS.items():
            before, after = report["effects"][name]
            if before and after and after > before * (1 + _NOTABLE_CHANGE):
                sentence += f" Predicted {noun}: {_change(before, after)}."
    return "NOTHING TO CHECK" if report["verdict"] == "idle" else report["outcome"], sentence


def run_lines(report: Upgrade) -> Iterator[str]:
    for each in (report["before"], report["after"]):
        yield "{}: {}. {} {}".format(text.setting(each), *text.headline(each), text.unchecked(each)).rstrip()
        yield from (f"  {budgets.describe(row)}" for row in each["budgets"] if not row["is_met"])
    yield ", ".join(
        f"{name} {old or 'none'} -> {new or 'none'}" for name, (old, new) in report["versions"].items()
    )


def new_findings(report: Upgrade) -> dict[str, list[dict[str, Any]]]:
    """Group the new findings under their headings, the most severe first."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for finding in report["new_findings"]:
        other = "New errors" if finding["severity"] == "error" else "New warnings and notes"
        groups.setdefault(_GROUPS.get(finding["kind"], other), []).append(finding)
    return groups


def other_findings(report: Upgrade) -> Iterator[tuple[str, list[str]]]:
    headings = {"gone": f"Gone under {report['releases'][1]}", "kept": "Under both releases"}
    for key, heading in headings.items():
        lines = [
            f"{x['severity']}: {text.title_of(x)}" + f" ({text.place(x['source'])})" * bool(x["source"])
            for x in report[f"{key}_findings"]
        ]
        if lines:
            yield heading, lines


def effect_table(report: Upgrade) -> list[list[str]]:
    """Tabulate the figures of both runs. It is empty unless both compiled a graph."""
    runs = report["before"], report["after"]
    if not all(run["graphs"] for run in runs):
        return []
    speed: dict[str, Any] = next(filter(None, (run["instances"][0]["speed"] for run in runs)), {})
    rows = [["", *report["releases"], "change"]]
    for name, (label, show) in _FIGURES.items():
        values = report["effects"][name]
        if any(values) or (name == "drift" and values != [None, None]):
            cells = ("-" if value is None else show(value) for value in values)
            rows.append([label.format_map(speed), *cells, _change(*values)])
    return rows


def defaults(report: Upgrade) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    headings = {
        True: "Changed defaults that reached this job",
        None: "Other changes, which matter only if the job relies on them",
        False: "Changed defaults that this job overrides",
    }
    for applies, heading in headings.items():
        if rows := [row for row in report["changed_defaults"] if row["applies"] is applies]:
            yield heading, rows


def new_value(default: dict[str, Any]) -> str:
    return default["after"] or "unconfirmed (AWS announced a change)"


def notes(report: Upgrade) -> Iterator[str]:
    for release in report["cut_short"]:
        yield f"The run under {release} did not finish, so its findings and figures may be partial."
    if skipped := [each["path"] for each in report["skipped_changes"]]:
        more = f" and {len(skipped) - _MOST_LISTED} more" * (len(skipped) > _MOST_LISTED)
        yield f"What the run under {report['releases'][1]} did to these files was dropped: " + (
            f"{', '.join(skipped[:_MOST_LISTED])}{more}."
        )
    yield from dict.fromkeys([*text.caveats(report["before"]), *text.caveats(report["after"])])


def command_line(report: Upgrade) -> str:
    """The command that makes this report again."""
    old, new = ([row["instance"] for row in report[run]["instances"]] for run in ("before", "after"))
    options = [f"--release {name}" for name in report["releases"]] + [
        f"--instance {x}" for x in old if old == new
    ]
    options += ["--dry"] * report["after"]["is_dry"]
    return f"localneuron check {' '.join(options)} -- {shlex.join(report['command'])}"


def annotated(report: Upgrade) -> list[annotations.Annotation]:
    """List the findings under the later release, and the upgrade's verdict unless it is PASS."""
    found = annotations.of_report(report["after"], with_verdict=False)
    if report["outcome"] != "PASS":
        found.append(annotations.without_line("verdict", "{}. {}".format(*headline(report))))
    return found


def _lines(report: Upgrade) -> Iterator[str]:
    yield "localneuron check: {}. {}".format(*headline(report))
    yield from (f"  {line}" for line in (command_line(report), *run_lines(report)))
    for heading, findings in new_findings(report).items():
        yield from ("", f"{heading}:")
        part = report["after"] | {"findings": findings, "totals": {"findings": len(findings)}}
        yield from (line and f"  {line}" for line in list(text.finding_lines(part))[1:])
    if rows := effect_table(report):
        yield from ("", "Accuracy, and predicted memory and time:", *(f"  {line}" for line in columns(rows)))
    for heading, changed in defaults(report):
        yield from ("", f"{heading}:")
        for row in changed:
            yield f"  {row['title']} ({row['release']}): {row['before']} -> {new_value(row)}"
            if row["applies"]:
                yield f"    affects: {row['affects']}"
            if row["restored_by"] and row["applies"] is not False:
                yield f"    restore: {row['restored_by']}"
    for heading, lines in other_findings(report):
        yield from ("", f"{heading}:", *(f"  {line}" for line in lines[:_MOST_LISTED]))
        if len(lines) > _MOST_LISTED:
            yield f"  ... and {len(lines) - _MOST_LISTED:,} more. --json and --html list more of them."
    if said := list(notes(report)):
        yield from ("", *said)


def render(report: Upgrade) -> str:
    return "\n".join(map(printable, _lines(report)))
