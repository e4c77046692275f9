"""Name graphs and tensors by their role in the program."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from localneuron.analysis.check.run import Run
from localneuron.errors import BACKWARD
from localneuron.observe.journal.book import Entry

_NUMBERED = "SyncTensorsGraph."  # The lazy device's names, which say nothing. Other front ends' are kept.


def _broken_at(source: list[Any]) -> str:
    file, line = source[4] if source[4:] else source[:2]
    return f"broken at {os.path.basename(file)}:{line}"


def _of_process(process: list[Entry]) -> dict[str, str]:
    graphs = {e["id"]: e for e in process if e["kind"] == "graph" and e["name"].startswith(_NUMBERED)}
    cuts: dict[str, Entry] = {}  # What most often made each graph run, in the order of their first runs.
    for cut in (entry for entry in process if entry["kind"] == "cut" and entry["graph"] in graphs):
        cuts[cut["graph"]] = max(cuts.get(cut["graph"], cut), cut, key=lambda entry: entry["count"])
    steps = [graphs[name] for name, cut in cuts.items() if cut["by"] == "step"]
    training = [graph for graph in steps if graph["has_backward"]] or steps
    names = {}
    for name, cut in cuts.items():
        graph = graphs[name]
        if cut["by"] != "step":
            names[name] = "part of a step" if cut["by"] == "part" else _broken_at(cut["source"])
        elif graph not in training:
            is_setup = graph["count"] == 1 and steps.index(graph) < steps.index(training[0])
            names[name] = "setup" if is_setup else "step without gradients"
        elif graph["count"] > 1:
            names[name] = "steady step"
        else:
            names[name] = "first step" if graph is training[0] else "later step"
    return names


def of_graphs(run: Run) -> dict[str, str]:
    """By each graph's id. Graphs of one role are numbered from the second on."""
    roles = {name: graph["name"] for name, graph in run.graphs.items()}
    for process in reversed(run.processes):
        roles |= _of_process(process)
    names, taken = {}, Counter[str]()
    for name, role in roles.items():
        taken[role] += 1
        names[name] = role if taken[role] == 1 else f"{role} ({taken[role]})"
    return names


def largest_tensors(run: Run, graph: Entry) -> list[Entry]:
    """Those of its profile, with a training step's own words for their roles and names."""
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
