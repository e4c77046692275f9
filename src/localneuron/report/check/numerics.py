"""The findings about rounding, overflow and NaNs."""

from collections.abc import Iterator

from localneuron.report.check.finding import NOTE, WARNING, Finding, located
from localneuron.report.check.run import Run
from localneuron.report.units import percent
from localneuron.runtime.journal.book import Entry


def _cure(entry: Entry) -> str:
    if not (cure := entry["cure"]):
        return "No flag or type that was tried cures it. Rescale the values at this line."
    steps = [f"compute in {cure['change']}"] * bool(cure["change"])
    steps += [f"compile with {cure['flags']}"] * bool(cure["flags"])
    advice = " and ".join(steps)
    proof = f"Confirmed by running with it: the error is then {percent(cure['error'])}."
    return f"{advice[0].upper()}{advice[1:]}. {proof}"


def findings_of(run: Run) -> Iterator[Finding]:
    drifts = run.drifts()
    # An overflow leaves NaNs in the weights, which later graphs then meet in fp32 too.
    has_overflowed = any(entry["error"] is None for entry in drifts)
    for entry in drifts:
        layers, culprit = entry["layers"], entry["culprit"]
        when = f"in execution {entry['execution']}" if entry["execution"] else "on the trace's example"
        if entry["first_nan"] is not None and not has_overflowed:
            cause = f"it first appears here {when}, and does so in fp32 too, so no cast is to blame"
            fix = "Check this line's inputs, as for a logarithm or a root of a negative number, or 0/0."
            yield Finding(
                "nan",
                WARNING,
                "A NaN reaches a result",
                cause,
                fix,
                located(layers[entry["first_nan"]]["source"]),
            )
        if culprit is None:
            continue
        source, error = located(layers[culprit]["source"]), layers[culprit]["error"]
        if entry["error"] is None or error is None:
            cause = (
                f"true values reach {entry['peak']:.3g} by here, and rounding gives infinity or NaN {when}"
            )
            yield Finding(
                "overflow", WARNING, "A value overflows under the device's casts", cause, _cure(entry), source
            )
        else:
            before = max((layer["error"] or 0 for layer in layers[:culprit]), default=0)
            title = f"Rounding moves the result by {percent(entry['error'])}"
            cause = f"the error against fp32 grows here from {percent(before)} to {percent(error)}, {when}"
            yield Finding("drift", WARNING, title, cause, _cure(entry), source)
    for entry in run.entries("unmeasured"):
        yield Finding("unmeasured", NOTE, "A graph's numerics could not be checked", entry["cause"], "", None)
