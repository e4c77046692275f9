"""Findings about numerics: drift, overflow, NaNs, gradient underflow and weight updates lost to rounding."""

from collections.abc import Iterator, Mapping
from typing import Any

from localneuron import settings
from localneuron.analysis.check.finding import ERROR, NOTE, WARNING, Finding, located
from localneuron.analysis.check.run import Run
from localneuron.analysis.units import counted, percent
from localneuron.observe.journal.detectors import is_certain_overflow
from localneuron.observe.journal.entries import Entry
from localneuron.observe.numerics import training

_NEARLY_ALL = 0.95
_FEWEST_UNMOVED_STEPS = 3
_TYPE_NAMES = {"f16": "fp16"}
_RESCALE = "No flag or type that was tried fixes it. Rescale the values at this line."
_SMALLEST_LIMIT = 240  # Of any format. Below it, nothing can have been too large.


def _advice(fix: Mapping[str, Any]) -> str:
    """Put a confirmed fix into words, as a sentence without its full stop."""
    steps = [f"compute in {fix['change']}"] * bool(fix["change"])
    steps += [f"compile with {fix['flags']}"] * bool(fix["flags"])
    text = " and ".join(steps)
    return f"{text[0].upper()}{text[1:]}"


def _underflow(entries: list[Entry]) -> Finding | None:
    total = sum(entry["elements"] for entry in entries)
    share = sum(entry["share"] * entry["elements"] for entry in entries) / total if total else 0
    if share < training.NOTABLE_SHARE:
        return None
    worst = max(entries, key=lambda entry: entry["share"])
    cause = f"this line's gradient is at most {worst['peak']:.3g}, which is too small for its number format"
    fix = "Scale the loss with a GradScaler."
    if confirmed := worst["fix"]:
        proof = f"Confirmed by running with it: {percent(confirmed['error'])} then underflows."
        fix = f"{_advice(confirmed)}. {proof} A GradScaler is the usual alternative."
    title = f"{percent(share)} of the gradients underflows to zero"
    if share >= _NEARLY_ALL:
        return Finding(
            "underflow", ERROR, f"Training cannot learn: {title}", cause, fix, located(worst["source"])
        )
    return Finding("underflow", WARNING, title, cause, fix, located(worst["source"]))


def _update_fixes(entries: list[Entry], worst: Entry) -> str:
    kept = next((entry["stochastic"] for entry in entries if entry.get("stochastic")), None)
    stochastic = f"Turn stochastic rounding on, with {settings.RT_STOCHASTIC_ROUNDING.name}=1."
    if fix := worst.get("fix"):
        other = f"{_advice(fix)}. Confirmed by running with it: {percent(fix['error'])} is then lost."
    else:
        then, now = (percent(worst[key] / worst["elements"]) for key in ("moved_in_fp32", "moved"))
        other = "Keep fp32 master weights: hold the parameters in float32, and narrow them only to compute, "
        other += (
            f"as torch.autocast and ZeRO-1 do{worst['narrowed_by'] and '. Unset '}{worst['narrowed_by']}. "
        )
        other += f"Confirmed by running the update in fp32: {then} of the elements move, against {now}."
    if kept and 0.5 < kept < 1.5:
        proof = f"the weights then move by {kept:.0%} of the update on average"
        return f"{stochastic} Confirmed by running with it: {proof}.\n{other}"
    return f"{other}\n{stochastic} That could not be confirmed: it moves these weights too seldom to measure."


def _lost_updates(entries: list[Entry]) -> Finding | None:
    """Report one optimizer's lost updates. Each step is weighted by the size of its update."""
    warm = max((index for index, entry in enumerate(entries) if entry["is_rising"]), default=0)
    entries, is_rising = entries[warm:], entries[-1]["is_rising"]
    share = sum(entry["lost"] for entry in entries) / sum(entry["wanted"] for entry in entries)
    if share < training.NOTABLE_SHARE:
        return None
    worst = max(entries, key=lambda entry: entry["lost"])
    dtype = _TYPE_NAMES.get(worst["dtype"], worst["dtype"])
    cause = f"a weight in {dtype} stays where it is if its update is under half the gap to the next number"
    cause += f". The weight {worst['worst']!r} loses the most" if worst["worst"] else ""
    cause += ". The warm-up's updates were scaled to the peak learning rate" * worst["is_at_peak"]
    cause += ". The updates were still growing, as in a warm-up, so later steps may lose less" * is_rising
    is_fatal, lost = share >= _NEARLY_ALL and not is_rising, f"loses {percent(share)} of the weights' updates"
    title = f"Training cannot learn: rounding {lost}" if is_fatal else f"Rounding {lost}"
    severity = ERROR if is_fatal else WARNING
    return Finding(
        "lost-updates", severity, title, cause, _update_fixes(entries, worst), located(worst["source"])
    )


def _frozen_weights(run: Run) -> Finding | None:
    # A loss scaler skips its first steps, until its scale is low enough.
    is_excused = any(run.entries("moved")) or any(run.entries("loss scaled")) or any(run.entries("nonfinite"))
    entries = sorted(run.entries("unmoved"), key=lambda entry: (entry["has_no_rate"], -entry["count"]))
    if is_excused or not entries:
        return None
    first, steps = (
        entries[0],
        sum(e["count"] for e in entries if e["has_no_rate"] == entries[0]["has_no_rate"]),
    )
    if steps < _FEWEST_UNMOVED_STEPS:
        return None
    title, source = f"no weight moved in {counted(steps, 'step')}", located(first["source"])
    if first["has_no_rate"]:
        fix = "Set a learning rate. If a scheduler starts at 0, call its step()."
        return Finding("lost-updates", WARNING, title.capitalize(), "the learning rate was 0", fix, source)
    cause = "the gradients are zero, or the updates are too small even for fp32"
    fix = "Check the learning rate, and that the loss gives gradients which nothing zeroes too early."
    return Finding("lost-updates", ERROR, f"Training cannot learn: {title}", cause, fix, source)


def _training_findings(run: Run) -> Iterator[Finding]:
    found: list[Finding | None] = []
    for process in run.processes:
        found.append(_underflow([entry for entry in process if entry["kind"] == "underflow"]))
        groups: dict[str, list[Entry]] = {}
        for entry in process:
            if entry["kind"] == "update":
                groups.setdefault(entry["group"], []).append(entry)
        found += map(_lost_updates, groups.values())
    yield from filter(None, found if any(found) else [_frozen_weights(run)])


def _fix(fix: Mapping[str, Any] | None) -> str:
    if not fix:
        return _RESCALE
    return f"{_advice(fix)}. Confirmed by running with it: the error is then {percent(fix['error'])}."


def _when(entry: Entry) -> str:
    return f"in execution {entry['execution']}" if entry["execution"] else "on the trace's example"


def _where(entry: Entry) -> str:
    return "in this line's gradient" if entry["is_backward"] else "here"


def _outcome(entry: Entry) -> str:
    return f"{entry['tensor']} becomes {'NaN' if entry['has_nan'] else 'infinite'}"


def _severity(run: Run, entry: Entry) -> str:
    """Return an overflow's severity. The device never runs a trace's example, so real inputs count more."""
    is_called = run.graphs.get(entry["graph"], {}).get("count")
    return WARNING if is_called and not entry["execution"] else ERROR


def _overflow(entry: Entry, severity: str) -> Finding:
    peak = entry["peak"]
    if peak is not None and peak >= _SMALLEST_LIMIT:
        how = f"true values reach {peak:.3g} {_where(entry)}, which rounding makes infinite"
    else:
        how = f"a value {_where(entry)} overflows on the way, or a divisor or the like rounds to zero"
    cause = f"{how}, and {_outcome(entry)} {_when(entry)}"
    title = (
        "Training makes the weights" if entry["corrupts_weights"] else "A result that is finite in fp32 is"
    )
    fix = _fix(entry["fix"])
    if entry["is_backward"] and not entry["fix"]:
        fix = "Let a GradScaler take the optimizer's step, so that it skips this one, or compute in bfloat16."
    title += f" {'NaN' if entry['has_nan'] else 'infinite'} on the device"
    return Finding("overflow", severity, title, cause, fix, located(entry["source"]))


def _overflows(run: Run) -> Iterator[Finding]:
    # Gradients that overflow do no harm to a program that skips those steps.
    skips_overflows = any(run.entries("loss scaled")) or any(run.entries("moved"))
    entries = [entry for entry in run.entries("nonfinite") if entry["cause"] == "rounding"]
    for entry in sorted(entries, key=lambda entry: (not entry["corrupts_weights"], not entry["execution"])):
        if is_certain_overflow(entry) or not skips_overflows:
            yield _overflow(entry, _severity(run, entry))


def _own_nans(run: Run) -> Iterator[Finding]:
    """Report the NaNs that fp32 has too. One that is only passed on is left out if its origin is known."""
    entries = list(run.entries("nonfinite"))
    skips_every_step = any(run.entries("loss scaled")) and not any(run.entries("moved"))
    causes = {entry["cause"] for entry in entries}
    for entry in sorted(entries, key=lambda entry: not entry["corrupts_weights"]):
        if entry["cause"] == "rounding" or not (entry["has_nan"] or entry["corrupts_weights"]):
            continue
        if entry["cause"] == "program":
            cause = f"it first appears {_where(entry)} {_when(entry)}, in fp32 too, so no cast is to blame"
            fix = "Check this line's inputs, as for a logarithm or a root of zero or less, or 0/0."
            fix += " If the loss had been growing, lower the learning rate." * entry["corrupts_weights"]
        elif causes == {"input"}:
            cause = f"{entry['given_in']} brings it to this line {_when(entry)}"
            fix = "Check the data for NaNs and infinities before it goes to the device."
        else:
            continue
        if entry["corrupts_weights"]:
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
            yield Finding("overflow", _severity(run, entry), title, cause, _fix(entry["fix"]), source)
        elif entry["error"] is None or error is None:
            title = "A value overflows inside a graph"
            cause = f"rounding gives infinity or NaN here {_when(entry)}, though in no output"
            fix = _fix(entry["fix"]) if entry["fix"] else "Rescale the values, or compute in a wider type."
            yield Finding("overflow", WARNING, title, cause, fix, source)
        else:
            before = max((layer["error"] or 0 for layer in layers[:culprit]), default=0)
            title = f"Rounding moves the result by {percent(entry['error'])}"
            cause = f"the error against fp32 grows here from {percent(before)} to {percent(error)}"
            yield Finding("drift", WARNING, title, f"{cause}, {_when(entry)}", _fix(entry["fix"]), source)


def not_checked(run: Run) -> list[str]:
    """List what the numerics studies skipped, as phrases for the headline."""
    left_out: dict[str, set[str]] = {}
    for entry in (*run.entries("unmeasured"), *run.entries("skipped")):
        left_out.setdefault(entry.get("what", "numerics"), set()).add(entry["graph"])
    return [f"the {what} of {counted(len(graphs), 'graph')}" for what, graphs in left_out.items()]


def findings_of(run: Run) -> Iterator[Finding]:
    yield from _overflows(run)
    # A stand-in's zeros may make NaNs, or gradients of zero.
    if not any(run.entries("refused")):
        yield from _own_nans(run)
        yield from _training_findings(run)
    yield from _drifts(run)
    for entry in run.entries("unmeasured"):
        yield Finding("unmeasured", NOTE, "A graph's numerics could not be checked", entry["cause"], "", None)
    if any(entry["what"] == "NaNs" for entry in run.entries("skipped")):
        title, cause = "A NaN or an infinity was not studied", "too many graphs had been studied before it"
        yield Finding("nan", WARNING, title, cause, "Check a shorter run, with fewer shapes.", None)
