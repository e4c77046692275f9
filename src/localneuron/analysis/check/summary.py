"""Build the report as the plain data that `--json` writes. The text and the page use only that data."""

import signal
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from localneuron import masking, version
from localneuron.analysis.check import budgets, performance, verdict
from localneuron.analysis.check.baseline import Baseline
from localneuron.analysis.check.finding import Finding, located
from localneuron.analysis.check.findings import findings_of
from localneuron.analysis.check.kernels import kernels_of
from localneuron.analysis.check.run import Run, graph_names, largest_tensors
from localneuron.analysis.prices import Prices
from localneuron.observe.journal.entries import Entry, Plan
from localneuron.targets import releases

Report = dict[str, Any]

FORMAT_VERSION = 2
MOST_LISTED = 200  # Of findings, graphs, kernels and recompiles.
_SHUTDOWN_STATUSES = 128 + signal.SIGINT, 128 + signal.SIGTERM
_USERS_TEXT = frozenset(
    {"title", "cause", "fix", "code", "name", "label", "module", "graph", "earlier", "path"}
)


def _graph(run: Run, entry: Entry, name: str, drift: Entry | None) -> dict[str, Any]:
    def with_lines(rows: list[Entry]) -> list[Entry]:
        return [row | {"source": located(row["source"])} for row in rows]

    profile = entry["profile"] and entry["profile"] | {"largest": largest_tensors(run, entry)}
    return {
        "name": name,
        "label": entry["name"],
        "source": located(entry["source"]),
        "compiled_by": entry["compiled_by"],
        "flags": entry["flags"],
        "executions": entry["count"],
        "operators": entry["operators"],
        "instructions": entry["instructions"],
        "instances": entry["instances"],
        "profile": profile and profile | {key: with_lines(profile[key]) for key in ("layers", "largest")},
        "drift": drift
        and {key: drift[key] for key in ("error", "execution", "culprit")}
        | {"cure": drift["fix"], "layers": with_lines(drift["layers"])},
    }


def _masked(value: Any, secrets: Sequence[str], key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _masked(item, secrets, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, secrets, key) for item in value]
    if key not in _USERS_TEXT or not isinstance(value, str):
        return value
    return (masking.mask_code if key == "code" else masking.mask_text)(value, secrets)


def summarise(
    folder: Path,
    command: Sequence[str],
    status: int,
    limits: Mapping[str, float],
    prices: Prices,
    is_dry: bool = False,
    *,
    fail_on: Collection[str] = (),
    baseline: Baseline | None = None,
    unwatched: Collection[int] = (),
    running: Collection[int] = (),
    skipped: Sequence[tuple[str, str]] = (),
    has_listened: bool = False,
    stopped_at: float | None = None,
) -> Report:
    """Build the report from the journals in `folder`, for a `command` that ended with `status`.

    `unwatched` are the processes that seemed to keep no journal, and `running` those that outlived it.
    `skipped` has the path and the kind of each file change that a dry run did not make.
    `has_listened` says that it had a TCP port open, and `stopped_at` when it got Ctrl-C or SIGTERM.
    """
    plan, run, secrets = Plan.read(folder), Run(folder), masking.secrets_of(command)
    # A signal is the only way to end a server, and its workers may not take it gracefully.
    is_server = has_listened and run.could_be_server()
    if is_server and stopped_at is not None:
        run.forget_crashes(since=stopped_at)
    is_shut_down = is_server and status in _SHUTDOWN_STATUSES
    ending = verdict.Ending(
        0 if is_shut_down else status,
        is_dry,
        len(set(unwatched) - run.pids),
        len(run.pids.intersection(running)),
    )
    # The program may have named its release itself, or implied one and its instance by an import.
    release = next((graph["release"] for graph in run.graphs.values()), plan.release or releases.FIRST.name)
    if len(ran_on := {next(iter(graph["instances"])) for graph in run.graphs.values()}) == 1:
        plan = replace(plan, instances=[*ran_on, *plan.instances[1:]])
    rows = [performance.on_instance(run, name, plan.instances[0], prices) for name in plan.instances]
    findings = [replace(finding, **_masked(asdict(finding), secrets)) for finding in findings_of(run, rows)]
    findings, accepted = baseline.split(findings) if baseline else (findings, list[Finding]())
    recompiles, roles = run.recompiles(), graph_names(run)
    by_label = {graph["name"]: roles[name] for name, graph in run.graphs.items()}
    drifts = {entry["graph"]: entry for entry in run.drifts()}
    errors = [entry["error"] for entry in run.entries("drift")]
    gradient_errors = [x for entry in run.entries("drift") if (x := entry.get("gradient_error")) is not None]
    totals = {
        "processes": len(run.processes),
        "graphs": run.most_graphs(),
        "recompiles": len(recompiles),
        "executions": sum(graph["count"] for graph in run.graphs.values()),
        "fallbacks": max(
            (sum(e["count"] for e in p if e["kind"] == "fallback") for p in run.processes), default=0
        ),
        "hbm_bytes": max(row["hbm_bytes"] for row in rows),
        "latency_ms": max((row["speed"]["slowest_ms"] for row in rows if row["speed"]), default=None),
        "drift": None if None in errors else max(errors, default=0.0),
        "gradient_drift": max(gradient_errors, default=None),
        "graphs_measured": len(drifts),
        "findings": len(findings),
        "accepted": len(accepted),
        "skipped_changes": len(skipped),
    }
    judged = budgets.judge(limits, totals)
    decided, exit_status = verdict.decide(run, ending, findings, accepted, judged, fail_on)

    def weight(graph: Entry) -> float:
        return graph["instances"][plan.instances[0]]["device_ms"] * (graph["count"] or 1e-6)

    graphs = sorted(run.graphs.values(), key=lambda graph: (graph["profile"] is None, -weight(graph)))
    listed = {
        "skipped_changes": [{"path": path, "change": change} for path, change in skipped[:MOST_LISTED]],
        "recompiles": [
            {key: by_label.get(entry[key], entry[key]) for key in ("graph", "earlier")}
            | {"change": entry["change"], "cause": entry["cause"], "source": located(entry["source"])}
            for entry in recompiles[:MOST_LISTED]
        ],
        "kernels": kernels_of(run)[:MOST_LISTED],
        "graphs": [
            _graph(run, each, roles[each["id"]], drifts.get(each["id"])) for each in graphs[:MOST_LISTED]
        ],
    }
    return {
        "format": FORMAT_VERSION,
        "localneuron": version.LOCALNEURON,
        "release": release,
        "command": masking.mask_command(command),
        "is_dry": is_dry,
        "outcome": verdict.outcome_of(decided),
        "verdict": decided,
        "unchecked": list(verdict.unchecked(run, ending, plan)),
        "command_status": status,
        "exit_status": exit_status,
        "fail_on": list(fail_on),
        "totals": totals,
        "budgets": judged,
        "findings": [asdict(finding) for finding in findings[:MOST_LISTED]],
        "accepted": [asdict(finding) for finding in accepted[:MOST_LISTED]],
        "instances": rows,
        "cores": [{"core": core, "peak_bytes": peak} for core, peak in run.peaks().items()],
        **_masked(listed, secrets),
    }
