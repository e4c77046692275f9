"""The findings about errors that were raised: refusals, stops of localneuron's own, and crashes."""

import math
from collections.abc import Iterator
from dataclasses import replace

from localneuron.analysis.check import eager
from localneuron.analysis.check.finding import ERROR, WARNING, Finding, located
from localneuron.analysis.check.run import GAVE_UP, UNCLEAR, Run, place_of
from localneuron.observe.journal.entries import Entry
from localneuron.observe.journal.failures import CAUGHT, FATAL, INTERNAL, PROBED

CAUGHT_MARK = " (caught)"  # This ends the title of a refusal that the program survived.
_AFTERMATHS = {
    GAVE_UP: "\nThe program caught this error, and then ran nothing more on the device.",
    UNCLEAR: "\nThe process caught this error, and then ran nothing more on the device. If that is intended, "
    "accept this finding with --baseline.",
}


def _memory_errors(run: Run) -> list[Entry]:
    return [entry for entry in run.errors if entry["topic"] == "memory"]


def out_of_memory(run: Run) -> Entry | None:
    """Return the first out-of-memory error that the program did not recover from."""
    # A trace tries to load its model at once, and leaves the error to the first call.
    fates = (FATAL,) if has_recovered_from_oom(run) else (FATAL, INTERNAL)
    return next((entry for entry in _memory_errors(run) if entry["fate"] in fates), None)


def has_recovered_from_oom(run: Run) -> bool:
    """Return whether the program caught an out-of-memory error, and also ran something that fits."""
    has_run = any(graph["count"] for graph in run.graphs.values())
    return has_run and any(entry["fate"] in (CAUGHT, PROBED) for entry in _memory_errors(run))


def stopped_at(run: Run) -> float:
    """Return the time at which a limit of localneuron's first ended a process or thread, or infinity."""
    stops = (entry for entry in run.errors if (entry["category"], entry["fate"]) == ("stop", FATAL))
    return min((entry["time"] for entry in stops), default=math.inf)


def has_crashed(run: Run) -> bool:
    """Return whether a process died of an error that is not the device's or localneuron's."""
    is_mistaken = any((entry["category"], entry["fate"]) == ("mistake", FATAL) for entry in run.errors)
    return is_mistaken or any(not entry["is_thread"] for entry in run.entries("crash"))


def is_inconclusive(finding: Finding) -> bool:
    """Return whether this is a caught refusal that may have been a probe, or the end of the job."""
    return finding.cause.endswith(_AFTERMATHS[UNCLEAR].strip())


def _finding(entry: Entry, stop_time: float, has_crash: bool) -> Finding | None:
    title, is_fatal = entry["text"].splitlines()[-1], entry["fate"] == FATAL
    kind, severity, cause = (
        entry["finding"],
        WARNING,
        entry["cause"] + _AFTERMATHS.get(entry["aftermath"], ""),
    )
    if kind != "refused" and entry["fate"] == PROBED:  # Libraries try imports to learn what is installed.
        return None
    if entry["category"] == "stop":
        kind, title = "stopped", f"localneuron could not go on, which says nothing of the device: {title}"
        cause += "" if is_fatal else "\nThe program caught this, and took a path that it may not take there."
    elif entry["category"] == "mistake":
        if not is_fatal:
            return None
        kind = "crash"
    elif not is_fatal:
        title += CAUGHT_MARK
    elif entry["time"] > stop_time:  # As when the other ranks lose the one that stopped.
        title += " (after localneuron had stopped)"
    elif has_crash and entry["follows_lost_rank"]:  # The crash is the cause, and not the device.
        title += " (after another rank had crashed)"
    else:
        severity = ERROR
    return Finding(
        kind, severity, title, cause.strip(), entry["fix"], located(entry["source"]), entry["count"]
    )


def findings_of(run: Run) -> Iterator[Finding]:
    stop_time, has_crash, found = stopped_at(run), has_crashed(run), dict[tuple, Finding]()
    for entry in sorted(run.errors, key=lambda entry: entry["aftermath"] != UNCLEAR):
        if entry["fate"] == INTERNAL or (entry["topic"] == "memory" and entry["fate"] == FATAL):
            continue
        if finding := _finding(entry, stop_time, has_crash):
            first = found.setdefault(key := (finding.title, place_of(entry["source"])), finding)
            found[key] = replace(first, count=max(first.count, finding.count))
    yield from found.values()
    crashes = list(run.grouped("crash", "is_thread"))
    # torchrun only says that a worker failed, which is news only if the worker left no reason.
    own = [entry for entry in crashes if not entry["text"].startswith("ChildFailedError")]
    for entry in own if own or any(entry["fate"] == FATAL for entry in run.errors) else crashes:
        title = "A thread crashed" if entry["is_thread"] else "The script crashed"
        crash = Finding("crash", WARNING, title, entry["text"], "", located(entry["source"]))
        yield eager.without_device(entry) or crash
