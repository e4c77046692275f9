"""The findings about rounding, overflow and NaNs."""

from collections.abc import Iterator, Mapping
from typing import Any

from localneuron.analysis.check import learning
from localneuron.analysis.check.finding import ERROR, NOTE, WARNING, Finding, located
from localneuron.analysis.check.fixes import advice
from localneuron.analysis.check.run import Run
from localneuron.analysis.units import counted, percent
from localneuron.observe.journal.book import Entry
from localneuron.observe.journal.overflows import is_certain_overflow

_RESCALE = "No flag or type that was tried fixes it. Rescale the values at this line."
_SMALLEST_LIMIT = 240  # Of any format. Below it, nothing can have been too large.


def _fix(fix: Mapping[str, Any] | None) -> str:
    if not fix:
        return _RESCALE
    return f"{advice(fix)}. Confirmed by running with it: the error is then {percent(fix['error'])}."


def _when(entry: Entry) -> str:
    return f"in execution {entry['execution']}" if entry["execution"] else "on the trace's example"


def _where(entry: Entry) -> str:
    return "in this line's gradient" if entry["is_backward"] else "here"


def _outcome(entry: Entry) -> str:
    return f"{entry['tensor']} becomes {'NaN' if entry['has_nan'] else 'infinite'}"


def _severity(run: Run, entry: Entry) -> str:
    """Of an overflow. The device never runs a trace's example, so real inputs count for more."""
    is_called = run.graphs.get(entry["graph"], {}).get("count")
    return WARNING if is_called and not entry["execution"] else ERROR


def _overflow(entry: Entry, severity: str) -> Finding:
    peak = entry["peak"]
    if peak is not None and peak >= _SMALLEST_LIMIT:
        how = f"true values reach {peak:.3g} {_where(entry)}, which rounding makes infinite"
    else:
        how = f"a value {_where(entry)} overflows on the way, or a divisor or the like rounds to zero"
    cause = f"{how}, and {_outcome(entry)} {_when(entry)}"
    title = "Training makes the weights" if entry["spoils_weights"] else "A result that is finite in fp32 is"
    fix = _fix(entry["fix"])
    if entry["is_backward"] and not entry["fix"]:
        fix = "Let a GradScaler take the optimizer's step, so that it skips this one, or compute in bfloat16."
    title += f" {'NaN' if entry['has_nan'] else 'infinite'} on the device"
    return Finding("overflow", severity, title, cause, fix, located(entry["source"]))


def _overflows(run: Run) -> Iterator[Finding]:
    # Gradients that overflow do no harm to a program that skips those steps.
    copes = any(run.entries("loss scaled")) or any(run.entries("moved"))
    entries = [entry for entry in run.entries("nonfinite") if entry["cause"] == "rounding"]
    for entry in sorted(entries, key=lambda entry: (not entry["spoils_weights"], not entry["execution"])):
        if is_certain_overflow(entry) or not copes:
            yield _overflow(entry, _severity(run, entry))


def _own_nans(run: Run) -> Iterator[Finding]:
    """Those that fp32 has too. One that only arrives in a graph is left out if its birth is known."""
    entries = list(run.entries("nonfinite"))
    skips_every_step = any(run.entries("loss scaled")) and not any(run.entries("moved"))
    causes = {entry["cause"] for entry in entries}
    for entry in sorted(entries, key=lambda entry: not entry["spoils_weights"]):
        if entry["cause"] == "rounding" or not (entry["has_nan"] or entry["spoils_weights"]):
            continue
        if entry["cause"] == "program":
            cause = f"it is born {_where(entry)} {_when(entry)}, in fp32 too, so no cast is to blame"
            fix = "Check this line's inputs, as for a logarithm or a root of zero or less, or 0/0."
            fix += " If the loss had been growing, lower the learning rate." * entry["spoils_weights"]
        elif causes == {"input"}:
            cause = f"{entry['given_in']} brings it to this line {_when(entry)}"
            fix = "Check the data for NaNs and infinities before it goes to the device."
        else:
            continue
        if entry["spoils_weights"]:
            title, cause = "Training makes the weights NaN or infinite", f"{cause}. Then {_outcome(entry)}"
            yield Finding("nan", ERROR, title, cause, fix, located(entry["source"]))
        elif entry["is_backward"] and entry["count"] > 1 and skips_every_step:
            title = "Training cannot learn: the loss scaler skips every step for a NaN"
            yield Finding("nan", ERROR, title, cause, fix, located(entry["source"]))
        else:
            yield Finding("nan", WARNING, "A NaN reaches a result", cause, fix, located(entry["source"]))


def _drifts(run: Run) -> Iterator[Finding]:
    explained = {entry["graph"] for entry in run.entries("nonfinite") if entry["cause"] == "rounding"}
    for entry in run.drifts():
        layers, culprit = entry["layers"], entry["culprit"]
        if culprit is None or (entry["error"] is None and entry["graph"] in explained):
            continue
        source, error = located(layers[culprit]["source"]), layers[culprit]["error"]
        if entry["changes_integers"]:
            title = "An overflow changes the integers that a graph gives, such as tokens or classes"
            cause = f"a value that is finite in fp32 becomes infinite or NaN here {_when(entry)}"
            yield Finding("overflow", _severity(run, entry), title, cause, _fix(entry["cure"]), source)
        elif entry["error"] is None or error is None:
            title = "A value overflows inside a graph"
            cause = f"rounding gives infinity or NaN here {_when(entry)}, though in no output"
            fix = _fix(entry["cure"]) if entry["cure"] else "Rescale the values, or compute in a wider type."
            yield Finding("overflow", WARNING, title, cause, fix, source)
        else:
            before = max((layer["error"] or 0 for layer in layers[:culprit]), default=0)
            title = f"Rounding moves the result by {percent(entry['error'])}"
            cause = f"the error against fp32 grows here from {percent(before)} to {percent(error)}"
            yield Finding("drift", WARNING, title, f"{cause}, {_when(entry)}", _fix(entry["cure"]), source)


def not_checked(run: Run) -> list[str]:
    """What the numerics left out, each as a phrase for the headline."""
    left_out: dict[str, set[str]] = {}
    for entry in (*run.entries("unmeasured"), *run.entries("skipped")):
        left_out.setdefault(entry.get("what", "numerics"), set()).add(entry["graph"])
    return [f"the {what} of {counted(len(graphs), 'graph')}" for what, graphs in left_out.items()]


def findings_of(run: Run) -> Iterator[Finding]:
    yield from _overflows(run)
    # A stand-in's zeros may make NaNs, or gradients of zero.
    if not any(run.entries("refused")):
        yield from _own_nans(run)
        yield from learning.findings_of(run)
    yield from _drifts(run)
    for entry in run.entries("unmeasured"):
        yield Finding("unmeasured", NOTE, "A graph's numerics could not be checked", entry["cause"], "", None)
    if any(entry["what"] == "NaNs" for entry in run.entries("skipped")):
        title, cause = "A NaN or an infinity was not studied", "too many graphs had been studied before it"
        yield Finding("nan", WARNING, title, cause, "Check a shorter run, with fewer shapes.", None)
