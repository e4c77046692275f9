"""Predict the time of a training step, with the time for which ranks wait for each other."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from localneuron.analysis.check.jobs import Job, Rank, jobs_of
from localneuron.analysis.check.run import Run
from localneuron.compiler.cost import Machine
from localneuron.compiler.cost.timing import host_seconds, retraced_seconds
from localneuron.device.executions import GRADIENT
from localneuron.observe.journal.entries import Entry


class MeanStep(NamedTuple):
    seconds: float
    batch: int | None
    workers: int
    ranks_per_batch: int


class _Mark(NamedTuple):
    """A point at which a rank posts a call, or waits until its peers have posted theirs."""

    at: float  # Seconds of its own work since the step began.
    channel: Hashable
    ranks: Sequence[int] = ()  # Those that it waits for.
    number: int = 0  # Of the awaited call, in its channel.


def device_seconds(graph: Entry, machine: Machine) -> float:
    return graph["instances"][machine.instance.name]["device_ms"] / 1e3


def _own_seconds(run: Run, launches: Mapping[str, int], moved: int, machine: Machine) -> float:
    known = [(run.graphs[name], count) for name, count in launches.items() if name in run.graphs]
    device = sum(device_seconds(graph, machine) * count for graph, count in known)
    traced = sum(graph.get("traced_projections", 0) * count for graph, count in known)
    return retraced_seconds(device, traced, machine) + host_seconds(moved, machine, sum(launches.values()))


def _steps_of(run: Run, process: list[Entry]) -> list[Entry]:
    """List a process's steps. If any of them trains, evaluation and logging steps are left out."""
    steps = [entry for entry in process if entry["kind"] == "step"]
    training = {name for name, graph in run.graphs.items() if graph["has_backward"]}
    return [step for step in steps if not training.isdisjoint(step["graphs"])] or steps


def _steady(steps: list[Entry]) -> list[Entry]:
    return [step for step in steps if step["count"] > 1] or steps[1:] or steps


def _updates_of(run: Run, process: list[Entry], training: list[Entry]) -> list[Entry]:
    """List the steps into which a program splits off its optimizer, with a `mark_step` after `backward`."""
    reading = {
        entry["graph"]
        for entry in process
        if entry["kind"] == "roles" and any(GRADIENT in roles for roles in entry["by_type"].values())
    }
    own = {step["slot"] for step in training}
    later = (entry for entry in process[training[0]["slot"] :] if entry["kind"] == "step")
    return [
        step
        for step in later
        if step["slot"] not in own
        and (
            not reading.isdisjoint(step["graphs"])
            or (step["count"] > 1 and not any(run.graphs.get(x, {}).get("flops") for x in step["graphs"]))
        )
    ]


def _marks(run: Run, rank: Rank, step: Entry, machine: Machine) -> Iterator[_Mark]:
    elapsed, posts = 0.0, Counter[Hashable]()
    for item in step["timeline"]:
        if not isinstance(item, str):
            at = elapsed + item["seconds"].get(machine.instance.name, 0)
            yield _Mark(at, item["channel"], item.get("ranks", ()), item.get("number", 0))
            continue
        graph, seconds = run.graphs.get(item, {}), _own_seconds(run, {item: 1}, 0, machine)
        for call in graph.get("collectives", ()):
            at, groups = elapsed + call["at"] * seconds, rank.groups_in(graph, call)
            yield from (_Mark(at, group) for group in groups)
            for group in groups:
                yield _Mark(at, group, group, posts[group])
                posts[group] += 1
        elapsed += seconds


def _waits(timelines: Mapping[int, Sequence[_Mark]]) -> dict[int, float]:
    """Replay a step that all ranks begin together. Return each one's wait, such as a pipeline's bubbles."""
    totals = Counter((x.channel, rank) for rank, marks in timelines.items() for x in marks if not x.ranks)
    queues, waits = {rank: deque(marks) for rank, marks in timelines.items()}, dict.fromkeys(timelines, 0.0)
    posted: dict[Hashable, list[float]] = defaultdict(list)

    def advance(rank: int, mark: _Mark) -> bool:
        if not mark.ranks:
            posted[mark.channel, rank].append(mark.at + waits[rank])
            return True
        # A peer whose step has no such call made it in another, or was not started.
        peers = [posted[key] for peer in mark.ranks if totals[key := (mark.channel, peer)] > mark.number]
        if is_ready := all(len(times) > mark.number for times in peers):
            waits[rank] = max([waits[rank], *(times[mark.number] - mark.at for times in peers)])
        return is_ready

    is_moving = True
    while is_moving:
        is_moving = False
        for rank, queue in queues.items():
            while queue and advance(rank, queue[0]):
                queue.popleft()
                is_moving = True
    return waits


def _usual(steps: list[Entry]) -> Entry:
    return max(reversed(steps), key=lambda step: step["count"])


def _waits_by_process(run: Run, job: Job, machine: Machine) -> dict[int, float]:
    """Return the seconds that each rank waits in its usual step, by the `id` of its process."""
    timelines = {
        rank.number: list(_marks(run, rank, _usual(steps), machine))
        for rank in job.ranks.values()
        if (steps := _steps_of(run, rank.process))
    }
    return {id(job.ranks[rank].process): seconds for rank, seconds in _waits(timelines).items()}


def _mean_seconds(run: Run, process: list[Entry], steps: list[Entry], machine: Machine) -> float:
    def total(some: list[Entry]) -> float:
        return sum(x["count"] * _own_seconds(run, x["graphs"], x["host_bytes"], machine) for x in some)

    steady, updates = _steady(steps), _updates_of(run, process, steps)
    return total(steady) / sum(x["count"] for x in steady) + total(updates) / sum(x["count"] for x in steps)


def mean_step(run: Run, machine: Machine) -> MeanStep | None:
    """Time the slowest worker's mean step, without a first one that differs."""
    workers = [(process, steps) for process in run.processes if (steps := _steps_of(run, process))]
    if not workers:
        return None
    jobs = jobs_of(run)
    waits = {key: seconds for job in jobs for key, seconds in _waits_by_process(run, job, machine).items()}
    times = {id(x): _mean_seconds(run, x, steps, machine) + waits.get(id(x), 0) for x, steps in workers}
    slowest = max(times, key=times.__getitem__)
    job = next((job for job in jobs if any(id(x.process) == slowest for x in job.ranks.values())), None)
    team = {id(rank.process) for rank in job.ranks.values()} if job else {slowest}
    # Only a pipeline's first stage need upload the batch.
    usual = (max(steps, key=lambda step: step["count"]) for process, steps in workers if id(process) in team)
    batch = max(step["batch"] or 0 for step in usual)
    return MeanStep(times[slowest], batch or None, len(workers), job.ranks_per_batch() if job else 1)
