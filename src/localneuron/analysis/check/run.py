"""The journals of one run's processes, merged, and the names that reports give to graphs and tensors."""

import os
from collections import Counter
from collections.abc import Hashable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from localneuron.errors import BACKWARD
from localneuron.observe.journal import entries
from localneuron.observe.journal.entries import Entry
from localneuron.observe.journal.failures import CAUGHT, FATAL, PROBED, TASK

# What followed a refusal that the program caught.
WENT_ON = "went on"  # The process compiled or ran another graph, or a test expected the error.
GAVE_UP = "gave up"  # Nothing more ran, so the refusal ended the job as surely as an uncaught one.
UNCLEAR = "unclear"  # Nothing more ran, but the job's work may have been done already.

_MOST_KERNELS = 3  # In a graph's name.
_NUMBERED = "SyncTensorsGraph."  # The lazy device's names, which say nothing. Other front ends' are kept.


def place_of(source: Any) -> Hashable:
    """Return a key for a source: its line, and the user's own line that led to it."""
    return source and (*source[:2], *map(tuple, source[4:]))


class Run:
    def __init__(self, folder: Path) -> None:
        self.processes = list(entries.read(folder))
        self.pids = {process[0]["pid"] for process in self.processes if process}
        self.graphs: dict[str, Entry] = {}  # Each one's `count` is its executions in all processes.
        for entry in self.entries("graph"):
            first = self.graphs.setdefault(entry["id"], entry | {"count": 0})
            first["count"] += entry["count"]
            first["profile"] = first["profile"] or entry["profile"]

    def entries(self, kind: str) -> Iterator[Entry]:
        return (entry for process in self.processes for entry in process if entry["kind"] == kind)

    def could_be_server(self) -> bool:
        """Return whether graphs ran, and not for training or in a job with a process for each rank."""
        ran = [graph for graph in self.graphs.values() if graph["count"]]
        ranks = sum(
            any(e["kind"] == "graph" and e["is_lazy"] and e["ranks"] > 1 for e in p) for p in self.processes
        )
        return bool(ran) and ranks < 2 and not any(graph["has_backward"] for graph in ran)

    def forget_crashes(self, since: float) -> None:
        # An entry's place in its process is its slot, so it must stay there.
        for entry in self.entries("crash"):
            if entry["time"] >= since:
                entry["kind"] = "shutdown"

    @cached_property
    def errors(self) -> list[Entry]:
        """Each error of ours, with its final `fate` and, if it was caught, its `aftermath`.

        An error that was sent to another process takes the fate that its copy had there.
        """
        raised = [(p, e) for p in self.processes for e in p if e["kind"] == "error" and e["count"] > 0]
        copies = {(entry["note"], entry["fate"]): entry for _, entry in raised if entry["is_copy"]}
        errors = []
        for process, entry in (pair for pair in raised if not pair[1]["is_copy"]):
            ending, raised_at = entry, process[entry["time_slot"]]["count"]
            if entry["fate"] not in (FATAL, CAUGHT, PROBED):
                found = (copies.get((entry["note"], fate)) for fate in (FATAL, CAUGHT, PROBED))
                ending = next(filter(None, found), entry)
            fate, aftermath = FATAL if ending["fate"] == TASK else ending["fate"], ""
            if fate == CAUGHT and entry["category"] == "refusal":
                aftermath = self._aftermath(ending, raised_at, None if ending["is_copy"] else process)
            errors.append(entry | {"fate": FATAL if aftermath == GAVE_UP else fate, "aftermath": aftermath})
        return errors

    def _aftermath(self, entry: Entry, raised_at: int, process: list[Entry] | None) -> str:
        """Say what followed a caught refusal. Without a `process`, the work of any process counts."""
        uses = list(self.entries("device used"))
        own = uses if process is None else [each for each in process if each["kind"] == "device used"]
        if entry["handler"] == "test" or any(use["count"] > raised_at for use in own):
            return WENT_ON
        if any(use["count"] > raised_at for use in uses):  # It was a probe in a child, or one rank gave up.
            return UNCLEAR
        has_run = any(graph["count"] for graph in self.graphs.values())
        return UNCLEAR if has_run and entry["handler"] != "catch-all" else GAVE_UP

    def most_graphs(self) -> int:
        """Count the graphs of the process that has most, so that ranks with the same step count once."""
        return max(
            (sum(entry["kind"] == "graph" for entry in process) for process in self.processes), default=0
        )

    def peaks(self) -> dict[int, int]:
        peaks: dict[int, int] = {}
        for entry in self.entries("peak"):
            peaks[entry["core"]] = max(peaks.get(entry["core"], 0), entry["count"])
        return dict(sorted(peaks.items()))

    def grouped(self, kind: str, *fields: str) -> list[Entry]:
        """Group entries by line and `fields`. A group's count is that of the process that had most."""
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
        """List the recompiles of the process that had most, without the normal one after a first step."""

        def of(process: list[Entry]) -> list[Entry]:
            runs = {entry["name"]: entry["count"] for entry in process if entry["kind"] == "graph"}
            found = (entry for entry in process if entry["kind"] == "recompile" and entry["count"])
            return [
                entry for entry in found if not entry["may_be_warm_up"] or runs.get(entry["earlier"], 0) > 1
            ]

        return max(map(of, self.processes), key=len, default=[])

    def drifts(self) -> list[Entry]:
        """List the worst drift measurement of each graph, the worst graph first."""
        worst: dict[str, Entry] = {}
        for entry in sorted(self.entries("drift"), key=severity_of_drift, reverse=True):
            worst.setdefault(entry["graph"], entry)
        return list(worst.values())


def severity_of_drift(entry: Entry) -> tuple[bool, float]:
    return entry["error"] is None, entry["error"] or 0


def _broken_at(source: list[Any]) -> str:
    file, line = source[4] if source[4:] else source[:2]
    return f"broken at {os.path.basename(file)}:{line}"


def _graph_roles(process: list[Entry]) -> dict[str, str]:
    graphs = {e["id"]: e for e in process if e["kind"] == "graph" and e["name"].startswith(_NUMBERED)}
    triggers: dict[str, Entry] = {}  # What most often made each graph run, in the order of their first runs.
    for trigger in (entry for entry in process if entry["kind"] == "trigger" and entry["graph"] in graphs):
        triggers[trigger["graph"]] = max(
            triggers.get(trigger["graph"], trigger), trigger, key=lambda entry: entry["count"]
        )
    steps = [graphs[name] for name, trigger in triggers.items() if trigger["by"] == "step"]
    training = [graph for graph in steps if graph["has_backward"]] or steps
    names = {}
    for name, trigger in triggers.items():
        graph = graphs[name]
        if trigger["by"] == "break" and graph["kernels"] and not steps:  # There is no step to break.
            names[name] = f"kernel {', '.join(graph['kernels'][:_MOST_KERNELS])}"
        elif trigger["by"] != "step":
            names[name] = "part of a step" if trigger["by"] == "part" else _broken_at(trigger["source"])
        elif graph not in training:
            is_setup = graph["count"] == 1 and steps.index(graph) < steps.index(training[0])
            names[name] = "setup" if is_setup else "step without gradients"
        elif graph["count"] > 1:
            names[name] = "steady step"
        else:
            names[name] = "first step" if graph is training[0] else "later step"
    return names


def graph_names(run: Run) -> dict[str, str]:
    """Name each graph by its role, keyed by id. Graphs that share a role are numbered from the second on."""
    roles = {name: graph["name"] for name, graph in run.graphs.items()}
    for process in reversed(run.processes):
        roles |= _graph_roles(process)
    names, taken = {}, Counter[str]()
    for name, role in roles.items():
        taken[role] += 1
        names[name] = role if taken[role] == 1 else f"{role} ({taken[role]})"
    return names


def largest_tensors(run: Run, graph: Entry) -> list[Entry]:
    """List a graph's largest tensors, named as weight, gradient, optimizer state or batch where known."""
    roles, names = (_by_input_type(run, graph, kind) for kind in ("roles", "names"))

    def described(tensor: Entry) -> Entry:
        if tensor["role"] == "input":
            role, name = (next(told.get(tensor["type"], iter(())), None) for told in (roles, names))
            return tensor | {"role": role or "input", "name": name or tensor["name"]}
        is_backward = tensor["source"] and tensor["source"][2] == BACKWARD
        is_gradient = is_backward and tensor["role"] in ("output", "intermediate")
        return tensor | {"role": "gradient"} if is_gradient else tensor

    return list(map(described, graph["profile"]["largest"]))


def _by_input_type(run: Run, graph: Entry, kind: str) -> dict[str, Iterator[str | None]]:
    told = (entry["by_type"] for entry in run.entries(kind) if entry["graph"] == graph["id"])
    return {type: iter(words) for type, words in next(told, dict[str, Any]()).items()}
