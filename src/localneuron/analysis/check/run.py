"""What the processes of one run did, merged."""

from collections import Counter
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

from localneuron.observe.journal import book
from localneuron.observe.journal.book import Entry
from localneuron.observe.journal.failures import CAUGHT, FATAL, TASK


def place_of(source: Any) -> Hashable:
    """The line, and the user's own line that led to it."""
    return source and (*source[:2], *map(tuple, source[4:]))


class Run:
    def __init__(self, folder: Path) -> None:
        self.processes = list(book.read(folder))
        self.pids = {process[0]["pid"] for process in self.processes if process}
        self.graphs: dict[str, Entry] = {}  # Each one's `count` is its executions in all processes.
        for entry in self.entries("graph"):
            first = self.graphs.setdefault(entry["id"], entry | {"count": 0})
            first["count"] += entry["count"]
            first["profile"] = first["profile"] or entry["profile"]

    def entries(self, kind: str) -> Iterator[Entry]:
        return (entry for process in self.processes for entry in process if entry["kind"] == kind)

    def errors(self) -> list[Entry]:
        """Each error of ours, with what became of it. One that was sent to another process ends there."""
        happened = [entry for entry in self.entries("error") if entry["count"] > 0]
        originals = [entry for entry in happened if not entry["is_copy"]]
        copies = {(entry["note"], entry["fate"]) for entry in happened if entry["is_copy"]}

        def final(entry: Entry) -> str:
            if entry["fate"] in (FATAL, CAUGHT):
                return entry["fate"]
            elsewhere = (fate for fate in (FATAL, CAUGHT) if (entry["note"], fate) in copies)
            return next(elsewhere, FATAL if entry["fate"] == TASK else entry["fate"])

        return [entry | {"fate": final(entry)} for entry in originals]

    def most_graphs(self) -> int:
        """In any one process: ranks that compile the same step do not count twice."""
        return max(
            (sum(entry["kind"] == "graph" for entry in process) for process in self.processes), default=0
        )

    def peaks(self) -> dict[int, int]:
        peaks: dict[int, int] = {}
        for entry in self.entries("peak"):
            peaks[entry["core"]] = max(peaks.get(entry["core"], 0), entry["count"])
        return dict(sorted(peaks.items()))

    def grouped(self, kind: str, *fields: str) -> list[Entry]:
        """One entry for each line and value of `fields`, with the count of the process that had most."""
        groups: dict[Hashable, Entry] = {}
        for process in self.processes:
            counts: Counter[Hashable] = Counter()
            for entry in (entry for entry in process if entry["kind"] == kind):
                key = place_of(entry["source"]), *(entry[field] for field in fields)
                counts[key] += entry["count"]
                group = groups.setdefault(key, entry | {"count": 0})
                group["count"] = max(group["count"], counts[key])
        return list(groups.values())

    def recompiles(self) -> list[Entry]:
        """Those of the process that had most, without the one that follows any first step."""

        def of(process: list[Entry]) -> list[Entry]:
            runs = {entry["name"]: entry["count"] for entry in process if entry["kind"] == "graph"}
            found = (entry for entry in process if entry["kind"] == "recompile")
            return [
                entry for entry in found if not entry["may_be_warm_up"] or runs.get(entry["earlier"], 0) > 1
            ]

        return max(map(of, self.processes), key=len, default=[])

    def drifts(self) -> list[Entry]:
        """The worst measurement of each graph, the worst graph first."""
        worst: dict[str, Entry] = {}
        for entry in sorted(self.entries("drift"), key=severity_of_drift, reverse=True):
            worst.setdefault(entry["graph"], entry)
        return list(worst.values())


def severity_of_drift(entry: Entry) -> tuple[bool, float]:
    return entry["error"] is None, entry["error"] or 0
