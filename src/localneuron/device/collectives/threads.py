"""Ranks as threads of one process, for the tools that run a whole job by themselves."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from localneuron.device.collectives.exchange import perform
from localneuron.graph.collectives import group_of
from localneuron.graph.ir import Node

T = TypeVar("T")

_COMBINERS: dict[str, np.ufunc] = {
    **{name: getattr(np, name) for name in ("add", "multiply", "maximum", "minimum")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
}


class _Meeting:
    def __init__(self, size: int) -> None:
        self.barrier = threading.Barrier(size)
        self.offers: list[Any] = [None] * size


class _Channel:
    def __init__(self, meeting: _Meeting, place: int) -> None:
        self._meeting, self._place = meeting, place

    def _swap(self, offer: Any, take: Callable[[list[Any]], object]) -> None:
        self._meeting.offers[self._place] = offer
        self._meeting.barrier.wait()
        take(self._meeting.offers)
        self._meeting.barrier.wait()

    def all_reduce(self, combiner: str, array: np.ndarray) -> None:
        def combine(offers: list[np.ndarray]) -> None:
            if self._place == 0:
                array[...] = reduce(_COMBINERS[combiner], offers)

        self._swap(array, combine)
        self.broadcast(array, 0)

    def broadcast(self, array: np.ndarray, root: int) -> None:
        self._swap(array, lambda offers: None if self._place == root else np.copyto(array, offers[root]))

    def all_gather(self, out: np.ndarray, array: np.ndarray) -> None:
        self._swap(array, lambda offers: np.concatenate(offers, out=out))

    def all_to_all(
        self, out: np.ndarray, array: np.ndarray, received: Sequence[int], sent: Sequence[int]
    ) -> None:
        parts = np.split(array, np.cumsum(sent)[:-1])
        self._swap(parts, lambda offers: np.concatenate([each[self._place] for each in offers], out=out))


class _World:
    def __init__(self, size: int) -> None:
        self.size = size
        self._meetings: dict[tuple[int, ...], _Meeting] = {}
        self._lock, self._has_failed = threading.Lock(), False

    def meeting(self, ranks: tuple[int, ...]) -> _Meeting:
        with self._lock:
            if self._has_failed:
                raise threading.BrokenBarrierError
            return self._meetings.setdefault(ranks, _Meeting(len(ranks)))

    def fail(self) -> None:
        with self._lock:
            self._has_failed = True
            for meeting in self._meetings.values():
                meeting.barrier.abort()


class ThreadExchange:
    def __init__(self, world: _World, rank: int) -> None:
        self._world, self.rank = world, rank

    def begin(self, count: int) -> None:
        """Do nothing: the ranks run one graph, so there is nothing to compare."""

    def perform(self, node: Node, arrays: list[np.ndarray]) -> list[np.ndarray]:
        group = group_of(node, self.rank, self._world.size)
        return perform(node, arrays, self.channel(group), group, self.rank)

    def channel(self, group: Sequence[int]) -> _Channel:
        ranks = tuple(sorted(group))
        return _Channel(self._world.meeting(ranks), ranks.index(self.rank))


def run_ranks(size: int, work: Callable[[ThreadExchange], T]) -> list[T]:
    """Return each rank's result. If one fails, the others stop at their next collective, and it raises."""
    world = _World(size)

    def run(rank: int) -> T:
        try:
            return work(ThreadExchange(world, rank))
        except BaseException:
            world.fail()
            raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    for future in futures:
        if (error := future.exception()) and not isinstance(error, threading.BrokenBarrierError):
            raise error
    return [future.result() for future in futures]
