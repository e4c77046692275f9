"""The report, as the plain data that `--json` writes. The text and the page are made from it alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from localneuron import versions
from localneuron.report.check import budgets, performance
from localneuron.report.check.finding import ERROR, WARNING, located
from localneuron.report.check.findings import findings_of
from localneuron.report.check.run import Run
from localneuron.report.prices import Prices
from localneuron.runtime.journal.book import Entry, Plan

Report = dict[str, Any]

FORMAT_VERSION = 1
_MOST_LISTED = 200  # Of findings, graphs and recompiles. `totals` counts them all.


def _graph(entry: Entry, drift: Entry | None) -> dict[str, Any]:
    def with_lines(rows: list[Entry]) -> list[Entry]:
        return [row | {"source": located(row["source"])} for row in rows]

    profile = entry["profile"]
    return {
        "name": entry["name"],
        "source": located(entry["source"]),
        "executions": entry["count"],
        "operators": entry["operators"],
        "instructions": entry["instructions"],
        "instances": entry["instances"],
        "profile": profile and profile | {key: with_lines(profile[key]) for key in ("layers", "largest")},
        "drift": drift
        and {key: drift[key] for key in ("error", "execution", "culprit", "cure")}
        | {"layers": with_lines(drift["layers"])},
    }


def _verdict(severities: Counter[str], is_met: bool, status: int, is_idle: bool) -> str:
    if severities[ERROR]:
        return "refused"
    if status:
        return "crashed"
    if not is_met:
        return "over-budget"
    return "warnings" if severities[WARNING] else "idle" if is_idle else "pass"


def summarise(
    folder: Path,
    command: Sequence[str],
    status: int,
    limits: Mapping[str, float],
    prices: Prices,
    is_dry: bool = False,
) -> Report:
    """`folder` holds the journals of `command`, which ended with `status`."""
    plan, run = Plan.read(folder), Run(folder)
    rows = [performance.on_instance(run, name, plan.instances[0], prices) for name in plan.instances]
    findings, recompiles = findings_of(run, rows, bool(status)), run.recompiles()
    drifts = {entry["graph"]: entry for entry in run.drifts()}
    errors = [entry["error"] for entry in run.entries("drift")]
    totals = {
        "processes": len(run.processes),
        "graphs": run.most_graphs(),
        "recompiles": len(recompiles),
        "executions": sum(graph["count"] for graph in run.graphs.values()),
        "fallbacks": max(
            (sum(e["count"] for e in p if e["kind"] == "fallback") for p in run.processes), default=0
        ),
        "hbm_bytes": max(row["hbm_bytes"] for row in rows),
        "drift": None if None in errors else max(errors, default=0.0),
        "graphs_measured": len(drifts),
        "findings": len(findings),
    }
    judged = budgets.judge(limits, totals)
    severities = Counter(finding.severity for finding in findings)
    verdict = _verdict(severities, all(row["is_met"] for row in judged), status, not run.graphs)

    def weight(graph: Entry) -> float:
        return graph["instances"][plan.instances[0]]["device_ms"] * (graph["count"] or 1e-6)

    graphs = sorted(run.graphs.values(), key=lambda graph: (graph["profile"] is None, -weight(graph)))
    return {
        "format": FORMAT_VERSION,
        "localneuron": versions.LOCALNEURON,
        "command": list(command),
        "is_dry": is_dry,
        "verdict": verdict,
        "command_status": status,
        "exit_status": status or int(verdict in ("refused", "over-budget")),
        "totals": totals,
        "budgets": judged,
        "findings": [asdict(finding) for finding in findings[:_MOST_LISTED]],
        "instances": rows,
        "cores": [{"core": core, "peak_bytes": peak} for core, peak in run.peaks().items()],
        "recompiles": [
            {key: entry[key] for key in ("graph", "earlier", "change", "cause")}
            | {"source": located(entry["source"])}
            for entry in recompiles[:_MOST_LISTED]
        ],
        "graphs": [_graph(graph, drifts.get(graph["id"])) for graph in graphs[:_MOST_LISTED]],
    }
