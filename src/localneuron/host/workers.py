"""Threads that take calls. Unlike a `ThreadPoolExecutor`'s, they go on once the main thread has ended."""

import contextvars
import queue
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

_T = TypeVar("_T")


class Workers:
    def __init__(self, count: int, name: str) -> None:
        self._calls, self._count = queue.SimpleQueue[tuple[Callable[[], Any], Future] | None](), count
        for _ in range(count):
            threading.Thread(target=self._serve, name=name, daemon=True).start()

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        if (taken := self._calls.get()) and taken[1].set_running_or_notify_cancel():
            try:
                taken[1].set_result(taken[0]())
            except BaseException as error:
                taken[1].set_exception(error)
        return taken is not None

    def submit(self, function: Callable[..., _T], *arguments: Any) -> Future[_T]:
        """Have a thread call `function`, in the caller's context."""
        future = Future[_T]()
        self._calls.put((partial(contextvars.copy_context().run, function, *arguments), future))
        return future

    def close(self) -> None:
        for _ in range(self._count):
            self._calls.put(None)


@contextmanager
def meanwhile(calls: Collection[Callable[[], _T]], threads: int) -> Iterator[list[_T]]:
    """Make the calls on up to so many threads while the block runs. The list then gets their results.

    After an error, the calls that have not begun are dropped, and the others are waited for. If only one
    thread is allowed, that is the caller's, after the block.
    """
    results: list[_T] = []
    if threads == 1:
        yield results
        results += [call() for call in calls]
        return
    workers = Workers(min(threads, len(calls)), "localneuron-build")
    futures = [workers.submit(call) for call in calls]
    workers.close()
    try:
        yield results
        results += [future.result() for future in futures]
    finally:
        wait([future for future in futures if not future.cancel()])


def in_parallel(calls: Collection[Callable[[], _T]], threads: int) -> list[_T]:
    with meanwhile(calls, threads) as results:
        pass
    return results
