"""Render the report for a terminal. The verdict comes first, and the text is short for any run."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from localneuron.analysis.check import budgets, verdict
from localneuron.analysis.check.failures import CAUGHT_MARK
from localneuron.analysis.check.summary import Report
from localneuron.analysis.units import columns, counted, in_bytes, percent, rounded, with_range
from localneuron.runtime_log import printable
from localneuron.targets import releases

_MOST_OF_A_KIND, _MOST_GRAPHS, _MOST_TENSORS = 8, 4, 3
_MOST_KERNELS, _MOST_KERNEL_LINES, _BAR_WIDTH = 4, 6, 16
_LONGEST_CODE = 160
_BAR = " .-=#"  # From idle to busy.


_SENTENCES = {
    "pass": "Nothing stands in the way on {instances}.",
    "warnings": "The device would run this, with {warnings}.",
    "accepted": "Nothing is new, but the baseline accepts errors that would still happen on the device.",
    "idle": "The command compiled no graph for a Neuron device.",
    "refused": "The device would refuse this job.",
    "ended": "The job needs something that this release does not support.",
    "wrong": "The device would run this, but not rightly.",
    "crashed": "The command ended with status {status}. This is what ran until then.",
    "over-budget": "The job is over its budget.",
    "flagged": "The job has findings that --fail-on names.",
    "stopped": "localneuron could not go on, so it cannot say whether the device would run this.",
    "unfinished": "A process crashed, although the command did not fail, so not all of the job ran.",
    "inconclusive": "A process ran nothing after a refusal that it caught, so the job may not have finished.",
    "unwatched": "A process was started without the check's variables. Pass LOCALNEURON_* on to it.",
    "unmeasured": "A budget had nothing to measure.",
}


def headline(report: Report) -> tuple[str, str]:
    """Return the outcome's word, such as PASS, and the sentence that explains it."""
    sentence = _SENTENCES[report["verdict"]].format(
        instances=", ".join(row["instance"] for row in report["instances"]),
        warnings=counted(sum(finding["severity"] == "warning" for finding in report["findings"]), "warning"),
        status=report["command_status"],
    )
    caught = sum(finding["title"].endswith(CAUGHT_MARK) for finding in report["findings"])
    if caught and report["verdict"] == "warnings":
        sentence += f" It raises {counted(caught, 'refusal')} that the program catches."
    word = "NOTHING TO CHECK" if report["verdict"] == "idle" else verdict.outcome_of(report["verdict"])
    return word, sentence


def unchecked(report: Report) -> str:
    """Return the part of the headline that says what was not checked."""
    parts = (
        report.get("unchecked") if report["verdict"] != "idle" or report.get("unchecked", [])[1:] else None
    )
    return f"Not checked: {'; '.join(parts)}." if parts else ""


def setting(report: Report) -> str:
    """Name the release and the instance on which the command ran."""
    return f"Neuron {report.get('release', releases.FIRST.name)} on {report['instances'][0]['instance']}"


def is_flagged(report: Report, finding: dict[str, Any]) -> bool:
    return verdict.is_flagged(finding["kind"], finding["severity"], report.get("fail_on", ()))


def place(source: dict[str, Any] | None) -> str:
    if not source:
        return ""
    file = source["file"].removeprefix(os.getcwd() + os.sep).rpartition("site-packages" + os.sep)[2]
    return f"{file}:{source['line']}" + (f", in {source['module']}" if source["module"] else "")


def innermost_place(source: dict[str, Any] | None) -> str:
    """Format the innermost line, since one line of the user's may stand for thousands of layers."""
    return place(source and source.get("library", source))


def facts(report: Report) -> list[str]:
    totals = report["totals"]
    drift = (
        f"error against fp32 {percent(totals['drift'])}"
        if totals["graphs_measured"]
        else "numerics not checked"
    )
    if 0 < totals["graphs_measured"] < totals["graphs"]:
        drift += f" in the {totals['graphs_measured']} measured"
    if totals.get("gradient_drift") is not None:
        drift += f" (gradients {percent(totals['gradient_drift'])})"
    counts = (counted(totals[f"{noun}s"], noun) for noun in ("graph", "recompile", "execution", "fallback"))
    accepted = [f"{counted(count, 'finding')} accepted"] if (count := totals.get("accepted")) else []
    return [*counts, "no values computed" if report["is_dry"] else drift, *accepted]


def instance_table(report: Report) -> list[list[str]]:
    speed = next((row["speed"] for row in report["instances"] if row["speed"]), None)
    rows = [["instance", "peak memory of a core"]]
    if speed:
        rows[0] += [
            f"ms per {speed['unit']} (range)",
            f"{speed['throughput_unit']}/s",
            "on cores",
            "$/hour",
            f"$ per million {speed['throughput_unit']}",
        ]
    for row in report["instances"]:
        memory = f"{in_bytes(row['hbm_bytes'])} of {in_bytes(row['hbm_capacity_bytes'])}"
        rows.append([row["instance"], memory if row["fits"] else f"too large: {memory}"])
        if speed := row["speed"]:
            time, cost = with_range(speed["ms"], speed["range_ms"]), speed["cost_per_million"]
            rows[-1] += [
                time,
                rounded(speed["throughput"]),
                str(speed["cores"]),
                rounded(row.get("usd_per_hour")),
                with_range(cost, bounds) if (bounds := speed.get("cost_range")) else rounded(cost),
            ]
    return rows


def generation_table(report: Report) -> list[list[str]]:
    """Tabulate TTFT and TPOT for one copy of a language model. The table is empty if none ran."""
    rows = [
        [row["instance"], *(rounded(found[key]) for key in ("ttft_ms", "tpot_ms", "tokens_per_second"))]
        for row in report["instances"]
        if (found := (row["speed"] or {}).get("generation"))
    ]
    return [["instance", "TTFT ms", "TPOT ms", "tokens/s of one copy"], *rows] if rows else []


def caveats(report: Report) -> list[str]:
    notes = list(dict.fromkeys(row["caveat"] for row in report["instances"] if row["caveat"]))
    priced = (row.get("price_source") for row in report["instances"] if row["speed"])
    notes += [f"Prices: {source}." for source in dict.fromkeys(priced) if source]
    if any(
        finding["kind"] == "unsupported" for finding in (*report["findings"], *report.get("accepted", ()))
    ):
        notes.append("The run went on past the refused operators with stand-ins, so its values may be wrong.")
    if report["is_dry"]:
        notes.append(
            "Every result was zero in this dry run, so code that depends on values may have gone another way."
        )
    return notes


def title_of(finding: dict[str, Any]) -> str:
    is_repeated = finding["count"] > 1 and finding["kind"] != "recompile"
    return finding["title"] + (f" ({finding['count']:,} times)" if is_repeated else "")


def finding_lines(report: Report) -> Iterator[str]:
    shown: Counter[str] = Counter()
    previous = None
    for finding in report["findings"]:
        shown[finding["kind"]] += 1
        if shown[finding["kind"]] > _MOST_OF_A_KIND and finding["kind"] != "unsupported":
            continue
        yield ""
        flag = f" [--fail-on: {finding['kind']}]" if is_flagged(report, finding) else ""
        yield f"{finding['severity']}: {title_of(finding)}{flag}"
        own = finding["source"]
        for label, source in (("at:", own), ("in:", own and own.get("library"))):
            if source:
                yield f"  {label:<7}{place(source)}"
                yield from [f"         {source['code'][:_LONGEST_CODE]}"] * bool(source["code"])
        is_repeat, previous = own and previous == (place(own), finding["fix"]), (place(own), finding["fix"])
        fix = "The same as above." if is_repeat and finding["fix"] else finding["fix"]
        for label, words in (("cause", finding["cause"]), ("fix", fix)):
            for number, line in enumerate(words.splitlines()):
                yield f"  {'' if number else label + ':':<7}{line.strip()}"
    listed = sum(
        count if kind == "unsupported" else min(count, _MOST_OF_A_KIND) for kind, count in shown.items()
    )
    if rest := report["totals"]["findings"] - listed:
        yield from ("", f"... and {rest:,} more. --json and --html list more of them.")


def kernel_facts(kernel: dict[str, Any]) -> list[str]:
    busy = ", ".join(f"{name} {engine['utilization']:.0%}" for name, engine in kernel["engines"].items())
    spills = in_bytes(kernel["spilled_bytes"]) + " spilled" if kernel["spilled_bytes"] else "no spills"
    spills += f", most at {place(kernel['spilled_at'])}" if kernel["spilled_at"] else ""
    calls = counted(kernel["calls"], "call") + " of " if kernel["calls"] else ""
    return [
        f"{calls}{rounded(kernel['ms'])} ms, bound by {kernel['bottleneck']}",
        f"busy: {busy}; {in_bytes(kernel['hbm_bytes'])} moved, {spills}",
        kernel["advice"],
    ]


def busiest_lines(kernel: dict[str, Any], count: int) -> list[tuple[str, dict[str, Any]]]:
    """Return a kernel's lines that keep an engine busy for longest, each with that engine."""
    lines = [(name, line) for name, engine in kernel["engines"].items() for line in engine["lines"]]
    return sorted(lines, key=lambda pair: -pair[1]["ms"])[:count]


def _bar(shares: list[float]) -> str:
    step = len(shares) // _BAR_WIDTH
    means = (sum(shares[at : at + step]) / step for at in range(0, len(shares), step))
    return f"|{''.join(_BAR[math.ceil(mean * (len(_BAR) - 1))] for mean in means)}|"


def _kernel_lines(kernel: dict[str, Any]) -> Iterator[str]:
    time, *rest = kernel_facts(kernel)
    rows = [
        [
            name,
            _bar(line["timeline"]),
            f"{line['ms'] / kernel['ms']:4.0%}",
            place(line["source"]),
            (line["source"] or {}).get("code", "")[: _LONGEST_CODE // 2],
        ]
        for name, line in busiest_lines(kernel, _MOST_KERNEL_LINES)
    ]
    yield from ("", f"Kernel {kernel['name']}, as predicted: {time}")
    yield from (f"  {line}" for line in (*rest, *columns(rows, left=5)))


def _lines(report: Report) -> Iterator[str]:
    yield "localneuron check: {}. {} {}".format(*headline(report), unchecked(report)).rstrip()
    yield f"  {setting(report)}" + f": {', '.join(facts(report))}" * bool(report["graphs"])
    yield from (f"  {budgets.describe(row)}" for row in report["budgets"])
    yield from finding_lines(report)
    if report["totals"]["hbm_bytes"]:
        yield from ("", "Predicted:", *(f"  {line}" for line in columns(instance_table(report))))
        yield from (f"  {line}" for line in columns(generation_table(report)))
    for number, graph in enumerate(report["graphs"][:_MOST_GRAPHS]):
        ms = rounded(graph["instances"][report["instances"][0]["instance"]]["device_ms"])
        runs = counted(graph["executions"], "execution")
        yield f"  {'' if number else 'graphs:':<9}{graph['name']}: {runs} of {ms} ms"
    if report["graphs"] and (profile := report["graphs"][0]["profile"]):
        for layer in profile["layers"][:1]:
            where = innermost_place(layer["source"]) or layer["name"]
            yield f"  slowest: {where} ({rounded(layer['ms'])} ms, bound by {layer['bound']})"
        for number, tensor in enumerate(profile["largest"][:_MOST_TENSORS]):
            what = f"{in_bytes(tensor['bytes'])} {tensor['type']} {tensor['name'] or tensor['role']}"
            yield f"  {'' if number else 'largest:':<9}{what}" + (
                f" at {innermost_place(tensor['source'])}" if tensor["source"] else ""
            )
    yield from (f"  {caveat}" for caveat in caveats(report))
    for kernel in report.get("kernels", [])[:_MOST_KERNELS]:
        yield from _kernel_lines(kernel)


def render(report: Report) -> str:
    return "\n".join(map(printable, _lines(report)))
