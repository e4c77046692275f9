"""The kinds of request that a run served, each as the graphs that one request executes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from localneuron.analysis.check.run import Run

PREFILL, DECODE = "context_encoding", "token_generation"  # How NxD Inference's keys for its graphs begin.


class Request(NamedTuple):
    times: float  # How often it was served.
    launches: Mapping[str, float]  # By graph: its executions in a mean request.
    batch: int | None
    prefill: Mapping[str, float] | None = None  # A language model's: those up to the first token.
    tokens: float = 0  # That it generates for each sequence.


def _mean(total: Mapping[str, float], times: float) -> dict[str, float]:
    return {graph: count / times for graph, count in total.items() if count}


def _journaled(run: Run) -> Iterator[Request]:
    times, tokens, batches = Counter[str](), Counter[str](), {}
    launches: dict[str, Counter[str]] = defaultdict(Counter)
    prefill: dict[str, Counter[str]] = defaultdict(Counter)
    for entry in run.entries("request"):
        times[entry["request"]] += entry["count"]
        batches[entry["request"]] = entry.get("batch")
    for entry in run.entries("tokens"):
        tokens[entry["request"]] += entry["count"]
    for entry in (entry for entry in run.entries("launch") if entry["graph"] in run.graphs):
        launches[entry["request"]][entry["graph"]] += entry["count"]
        prefill[entry["request"]][entry["graph"]] += entry["count"] * entry.get("is_prefill", False)
    for name, count in (+times).items():
        mean = _mean(launches[name], count)
        if mean and tokens[name]:
            yield Request(count, mean, batches[name], _mean(prefill[name], count), tokens[name] / count)
        elif len(mean) == 1:  # Calls of one graph are a request each.
            yield from (single(run, graph, total) for graph, total in (+launches[name]).items())
        elif mean:
            yield _with_phases(run, Request(count, mean, run.graphs[next(iter(mean))]["batch"]))


def _with_phases(run: Run, request: Request) -> Request:
    """For a loop of the program's own that calls a language model token by token."""
    prefill, decode = (
        {
            graph: count
            for graph, count in request.launches.items()
            if run.graphs[graph]["name"].startswith(key)
        }
        for key in (PREFILL, DECODE)
    )
    if not prefill or not decode:
        return request
    return request._replace(prefill=prefill, tokens=1 + sum(decode.values()))


def single(run: Run, graph: str, times: float) -> Request:
    return Request(times, {graph: 1}, run.graphs[graph]["batch"])


def around(run: Run, main: str) -> Request:
    """For a lazy program that marks no steps: the main graph, and those that run at least as often."""
    times = run.graphs[main]["count"]
    breaks = {entry["graph"] for entry in run.entries("cut")}
    others = {
        name: graph["count"] // times
        for name, graph in run.graphs.items()
        if graph["is_lazy"] and graph["count"] >= times > 0 and (times > 1 or name in breaks)
    }
    return Request(times, others | {main: 1}, None)


def of_run(run: Run) -> list[Request]:
    """Without those that ran once, such as a warm-up, whose graphs all ran in repeated ones too."""
    found = list(_journaled(run))
    steady = {graph for request in found if request.times > 1 for graph in request.launches}
    return [r for r in found if r.times > 1 or r.tokens or not steady.issuperset(r.launches)]


def pooled(generations: Sequence[Request]) -> Request:
    """The mean of generations that have one batch size."""
    times = sum(request.times for request in generations)
    launches: dict[str, float] = defaultdict(float)
    prefill: dict[str, float] = defaultdict(float)
    for request in generations:
        for total, own in ((launches, request.launches), (prefill, request.prefill or {})):
            for graph, count in own.items():
                total[graph] += count * request.times
    tokens = sum(request.tokens * request.times for request in generations) / times
    return Request(times, _mean(launches, times), generations[0].batch, _mean(prefill, times), tokens)
