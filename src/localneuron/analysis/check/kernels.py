"""The predicted time of the NKI kernels that a run called."""

from typing import Any

from localneuron.analysis.check.finding import located
from localneuron.analysis.check.run import Run
from localneuron.observe.journal.entries import Entry


def _with_lines(engine: Entry) -> Entry:
    return engine | {"lines": [line | {"source": located(line["source"])} for line in engine["lines"]]}


def kernels_of(run: Run) -> list[dict[str, Any]]:
    """List each kernel once, with its calls in all graphs. The one that takes most time comes first."""
    found: dict[str, Entry] = {}
    for graph in run.graphs.values():
        for kernel in graph.get("kernel_times", ()):
            found.setdefault(kernel["id"], kernel | {"calls": 0})["calls"] += kernel["calls"] * graph["count"]
    return [
        {key: value for key, value in kernel.items() if key != "id"}
        | {"spilled_at": located(kernel["spilled_at"])}
        | {"engines": {name: _with_lines(engine) for name, engine in kernel["engines"].items()}}
        for kernel in sorted(found.values(), key=lambda kernel: -kernel["ms"] * max(kernel["calls"], 1))
    ]
