"""A thread pool for an event loop. Each key stays on one thread, so its state needs no lock."""

import itertools
import math
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class ThreadPool:
    def __init__(
        self, count: int, call_soon: Callable[[Callable[[], None]], None], by_priority: bool
    ) -> None:
        """With a count of 0, work runs at once in the caller's thread."""
        self._call_soon, self._by_priority = call_soon, by_priority
        self._queues: list[queue.PriorityQueue] = [queue.PriorityQueue() for _ in range(count)]
        self._loads = [0] * count
        self._thread_of: dict[int, int] = {}
        self._serials = itertools.count()
        self._threads = [
            threading.Thread(target=self._serve, args=(tasks,), name="byteps-engine", daemon=True)
            for tasks in self._queues
        ]
        for thread in self._threads:
            thread.start()

    def run(
        self, key: int, nbytes: int, priority: int, work: Callable[[], T], then: Callable[[T], None]
    ) -> None:
        """Run `work` on the key's thread, and pass its result to `then` on the loop's thread."""
        if not self._queues:
            then(work())
            return
        if key not in self._thread_of:
            self._thread_of[key] = idlest = self._loads.index(min(self._loads))
            self._loads[idlest] += nbytes
        order = -priority if self._by_priority else 0
        self._queues[self._thread_of[key]].put((order, next(self._serials), work, then))

    def close(self) -> None:
        for tasks in self._queues:
            tasks.put((-math.inf, 0, None, None))
        for thread in self._threads:
            thread.join()

    def _serve(self, tasks: queue.PriorityQueue) -> None:
        while self._do(*tasks.get()[2:]):  # In a call of its own, so that an idle thread holds no tensor.
            pass

    def _do(self, work: Callable[[], Any] | None, then: Callable[[Any], None]) -> bool:
        if work is None:
            return False
        try:
            self._call_soon(partial(then, work()))
        except Exception as error:
            self._call_soon(partial(_throw, error))
        return True


def _throw(error: Exception) -> None:
    raise error
