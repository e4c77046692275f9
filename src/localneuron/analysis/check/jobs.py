"""The distributed jobs of a run: their ranks, what those exchanged, and which of them share a batch."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from localneuron.analysis.check.run import Run
from localneuron.observe.journal.entries import Entry

Group = tuple[int, ...]


def connected(rank: int, groups: Iterable[Sequence[int]]) -> set[int]:
    """Return the ranks that a chain of these groups leads to from `rank`."""
    reached, left = {rank}, set(map(tuple, groups))
    while touching := {group for group in left if not reached.isdisjoint(group)}:
        reached.update(*touching)
        left -= touching
    return reached


@dataclass
class Rank:
    number: int
    job_size: int
    process: list[Entry]

    def entries(self, kind: str) -> Iterator[Entry]:
        return (entry for entry in self.process if entry["kind"] == kind)

    def groups_in(self, graph: Entry, collective: Entry) -> list[Group]:
        """List this rank's groups in a graph's collective: one, or up to two pairs of a permute."""
        mesh = graph["meshes"][collective["mesh"]] or [range(self.job_size)]
        return [tuple(sorted(group)) for group in mesh if self.number in group and len(set(group)) > 1]

    @cached_property
    def exchanges(self) -> list[Entry]:
        """Every kind of eager or compiled call, with its count. An early one preceded all gradients."""
        found, is_training = list(self.entries("exchange")), False
        for graph in (graph for graph in self.entries("graph") if graph["count"]):
            for call in graph.get("collectives", ()):
                early = int(not is_training and (call["is_early"] or not graph["has_backward"]))
                for group in self.groups_in(graph, call):
                    counts = {True: early, False: graph["count"] - early}
                    found += (
                        call | {"ranks": group, "is_early": x, "count": n} for x, n in counts.items() if n
                    )
            is_training |= graph["has_backward"]
        merged: dict[str, Entry] = {}  # A step that is compiled again repeats its calls in another graph.
        for call in found:
            key = repr([call.get(x) for x in ("operator", "ranks", "shapes", "is_early", "shares_batch")])
            merged.setdefault(key, call | {"count": 0})["count"] += call["count"]
        return list(merged.values())

    @cached_property
    def batch_groups(self) -> set[Group]:
        """The groups in which it exchanges activations, and which therefore work on the same samples."""
        inferred = (call for call in self.exchanges if call.get("shares_batch"))
        return {tuple(entry["ranks"]) for entry in (*self.entries("shared batch"), *inferred)}


@dataclass
class Job:
    size: int
    ranks: dict[int, Rank]  # A dry run may start only some, and other nodes are not seen.

    def sharing_a_batch(self, rank: int) -> set[int]:
        return connected(rank, (group for each in self.ranks.values() for group in each.batch_groups))

    def ranks_per_batch(self) -> int:
        """Return the product of the degrees of tensor, context and pipeline parallelism."""
        rank = min(self.ranks)
        if len(self.ranks) == self.size:
            return len(self.sharing_a_batch(rank))
        own = list(map(set, self.ranks[rank].batch_groups))  # They are the rank's lines through a mesh.
        widest = math.prod(len(group) for group in own if not any(group < other for other in own))
        return min(max(widest, len(self.sharing_a_batch(rank))), self.size)


def jobs_of(run: Run) -> list[Job]:
    """Sort the processes into jobs. A rank's second process belongs to the second job of that size."""
    joined = [(entry, process) for process in run.processes for entry in process if entry["kind"] == "rank"]
    seen, jobs = Counter[tuple[int, int]](), dict[tuple[int, int], Job]()
    for entry, process in sorted(joined, key=lambda pair: pair[0]["time"]):
        rank, size = entry["rank"], entry["size"]
        seen[size, rank] += 1
        jobs.setdefault((size, seen[size, rank]), Job(size, {})).ranks[rank] = Rank(rank, size, process)
    return list(jobs.values())
