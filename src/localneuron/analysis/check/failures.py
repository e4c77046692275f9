"""The findings about errors that were raised: refusals, stops of localneuron's own, and crashes."""

import math
from collections.abc import Iterator
from dataclasses import replace

from localneuron.analysis.check.finding import ERROR, WARNING, Finding, located
from localneuron.analysis.check.run import Run, place_of
from localneuron.observe.journal.entries import Entry
from localneuron.observe.journal.failures import CAUGHT, FATAL, INTERNAL

CAUGHT_MARK = " (caught)"  # It ends the title of a refusal that ended nothing.


def _shortages(run: Run) -> list[Entry]:
    return [entry for entry in run.errors() if entry["topic"] == "memory"]


def shortage(run: Run) -> Entry | None:
    """The first lack of device memory that the program did not catch."""
    # A trace tries to load its model at once, and leaves the error to the first call.
    fates = (FATAL,) if has_backed_off(run) else (FATAL, INTERNAL)
    return next((entry for entry in _shortages(run) if entry["fate"] in fates), None)


def has_backed_off(run: Run) -> bool:
    """Whether the program ran out of memory, caught that, and then ran something that fits."""
    has_run = any(graph["count"] for graph in run.graphs.values())
    return has_run and any(entry["fate"] == CAUGHT for entry in _shortages(run))


def stopped_at(run: Run) -> float:
    """When localneuron first ended a process or a thread because it could not go on. Else infinity."""
    stops = (entry for entry in run.errors() if (entry["nature"], entry["fate"]) == ("stop", FATAL))
    return min((entry["time"] for entry in stops), default=math.inf)


def has_crashed(run: Run) -> bool:
    """Whether a process ended in an error that is neither a refusal nor a stop."""
    is_mistaken = any((entry["nature"], entry["fate"]) == ("mistake", FATAL) for entry in run.errors())
    return is_mistaken or any(not entry["is_thread"] for entry in run.entries("crash"))


def _finding(entry: Entry, stop_time: float) -> Finding | None:
    title, is_fatal = entry["text"].splitlines()[-1], entry["fate"] == FATAL
    kind, severity, cause = "refused", WARNING, entry["cause"]
    if entry["nature"] == "stop":
        kind, title = "stopped", f"localneuron could not go on, which says nothing of the device: {title}"
        cause += "" if is_fatal else "\nThe program caught this, and took a path that it may not take there."
    elif entry["nature"] == "mistake":
        if not is_fatal:
            return None
        kind = "crash"
    elif not is_fatal:
        title += CAUGHT_MARK
    elif entry["time"] > stop_time:  # As when the other ranks lose the one that stopped.
        title += " (after localneuron had stopped)"
    else:
        severity = ERROR
    return Finding(
        kind, severity, title, cause.strip(), entry["fix"], located(entry["source"]), entry["count"]
    )


def findings_of(run: Run) -> Iterator[Finding]:
    stop_time, found = stopped_at(run), dict[tuple, Finding]()
    for entry in run.errors():
        if entry["fate"] == INTERNAL or (entry["topic"] == "memory" and entry["fate"] != CAUGHT):
            continue
        if finding := _finding(entry, stop_time):
            first = found.setdefault(key := (finding.title, place_of(entry["source"])), finding)
            found[key] = replace(first, count=max(first.count, finding.count))
    yield from found.values()
    for entry in run.grouped("crash", "is_thread"):
        title = "A thread crashed" if entry["is_thread"] else "The script crashed"
        yield Finding("crash", WARNING, title, entry["text"], "", located(entry["source"]))
