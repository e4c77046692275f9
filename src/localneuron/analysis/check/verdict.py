"""Decide between PASS, FAIL and UNKNOWN, and say what was not checked."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from localneuron.analysis.check import failures, numerics
from localneuron.analysis.check.finding import ERROR, REFUSALS, SEVERITIES, WARNING, Finding
from localneuron.analysis.check.run import Run
from localneuron.analysis.units import counted
from localneuron.observe.journal.entries import Plan
from localneuron.targets import releases

PASS, FAIL, UNKNOWN = "PASS", "FAIL", "UNKNOWN"
_STATUSES = {PASS: 0, FAIL: 1, UNKNOWN: 3}
_OUTCOMES = dict.fromkeys(("pass", "warnings", "accepted", "idle"), PASS)
_OUTCOMES |= dict.fromkeys(("refused", "ended", "wrong", "crashed", "over-budget", "flagged"), FAIL)
_OUTCOMES |= dict.fromkeys(("stopped", "unfinished", "inconclusive", "unwatched", "unmeasured"), UNKNOWN)


@dataclass(frozen=True)
class Ending:
    """How the checked command ended, which the journals cannot tell."""

    status: int = 0  # The command's.
    is_dry: bool = False
    unwatched: int = 0  # Processes that used the simulator with no journal.
    running: int = 0  # Those that have a journal, and outlived the command.


def is_flagged(kind: str, severity: str, fail_on: Collection[str]) -> bool:
    """Return whether `--fail-on` names this finding. A severity covers the more severe ones too."""
    is_named = kind in fail_on and kind not in SEVERITIES
    return is_named or not set(SEVERITIES[SEVERITIES.index(severity) :]).isdisjoint(fail_on)


def outcome_of(verdict: str) -> str:
    return _OUTCOMES[verdict]


def decide(
    run: Run,
    ending: Ending,
    findings: Sequence[Finding],
    accepted: Sequence[Finding],
    budgets: Sequence[Mapping[str, Any]],
    fail_on: Collection[str],
) -> tuple[str, int]:
    """Return the verdict and the exit status. A certain failure takes precedence over an unknown."""
    errors = {finding.kind for finding in findings if finding.severity == ERROR}
    was_stopped = failures.stopped_at(run) < math.inf
    reasons = {
        "refused": not errors.isdisjoint(REFUSALS),
        "ended": "ended" in errors,
        "wrong": bool(errors),
        "crashed": ending.status and not was_stopped,
        "over-budget": any(row["is_met"] is False for row in budgets),
        "flagged": any(is_flagged(finding.kind, finding.severity, fail_on) for finding in findings),
        "stopped": any(finding.kind == "stopped" for finding in findings),
        "unfinished": failures.has_crashed(run) and any(finding.kind == "crash" for finding in findings),
        "inconclusive": any(map(failures.is_inconclusive, findings)),
        "unwatched": ending.unwatched,
        "unmeasured": any(row["is_met"] is None for row in budgets),
        "accepted": any(finding.severity == ERROR for finding in accepted),
        "warnings": any(finding.severity == WARNING for finding in findings),
        "idle": not run.graphs,
    }
    verdict = next((name for name, holds in reasons.items() if holds), "pass")
    # The 1 that Python gives for an error of localneuron's is not the command's own status.
    own = 0 if was_stopped and ending.status == 1 else ending.status
    return verdict, own or _STATUSES[outcome_of(verdict)] or ending.status


def _processes(count: int) -> str:
    return "1 process" if count == 1 else f"{count:,} processes"


def unchecked(run: Run, ending: Ending, plan: Plan) -> Iterator[str]:
    executed = {name for name, graph in run.graphs.items() if graph["count"]}
    measured = {entry["graph"] for entry in run.entries("drift")}
    if not run.graphs:
        yield "graphs, since nothing ran on the device"
    elif ending.is_dry:
        yield "values, numerics and checkpoints, since this was a dry run"
    elif plan.drift_limit is None:
        yield "numerics, which were turned off"
    elif not measured:
        yield "numerics, since no graph could be compared with fp32"
    else:
        yield from numerics.not_checked(run)
        excused = {entry["graph"] for kind in ("unmeasured", "skipped") for entry in run.entries(kind)}
        if left := sum(bool(run.graphs[name]["flops"]) for name in executed - measured - excused):
            yield f"the drift of {counted(left, 'other graph')}"
    if idle := len(run.graphs) - len(executed):
        yield f"running {counted(idle, 'graph')} that the program only compiled"
    named = (graph for graph in run.graphs.values() if graph["is_release_named"])
    if older := [x["compiled_by"] for x in named if x["compiled_by"] != releases.find(x["release"]).name]:
        yield f"compiling {counted(len(older), 'graph')} that the job loaded, as {older[0]} had compiled it"
    if run.graphs and (others := plan.instances[1:]):
        yield f"{', '.join(others)}, beyond memory and speed"
    if any(entry["is_thread"] for entry in run.entries("crash")):
        yield "the rest of a thread that crashed"
    if ending.unwatched:
        yield f"{_processes(ending.unwatched)} that kept no journal"
    if ending.running:
        yield f"the rest of {_processes(ending.running)} that outlived the command"
    if moved := sum(entry["count"] for entry in run.entries("left")):
        yield f"{counted(moved, 'test')} that pytest's budgets watched instead"
    if any(entry["count"] for entry in run.entries("dropped")):
        yield "what came after a journal was full"
