"""Run one execution in the background, while the script records the next step."""

import atexit
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, NamedTuple

from localneuron.locks import fork_safe


class _Running(NamedTuple):
    future: futures.Future[Sequence[Any]]
    deliver: Callable[[Sequence[Any]], None]


class Background:
    """The thread that runs at most one background execution."""

    def __init__(self) -> None:
        self._lock = fork_safe(threading.RLock())
        self._worker: futures.ThreadPoolExecutor | None = None
        self._running: _Running | None = None

    def start(
        self, compute: Callable[[Callable[[], None]], Sequence[Any]], deliver: Callable[[Sequence[Any]], None]
    ) -> None:
        """Start `compute`, and return once it has called its argument. `wait` gives `deliver` its results.

        What fails before that call is raised here.
        """
        with self._lock:
            self.wait()
            if self._worker is None:
                self._worker = futures.ThreadPoolExecutor(1, "execution")
                atexit.register(self.wait)
            has_begun = threading.Event()
            try:
                future = self._worker.submit(compute, has_begun.set)
            except RuntimeError:  # The interpreter is ending, and starts no thread.
                return deliver(compute(has_begun.set))
            self._running = _Running(future, deliver)
            future.add_done_callback(lambda _: has_begun.set())
            has_begun.wait()
            if future.done():
                self.wait()

    def wait(self) -> None:
        """Wait for the running execution and deliver its results. Its error is raised only once."""
        with self._lock:
            if (running := self._running) is None:
                return
            error = running.future.exception()  # Ctrl-C here leaves it running.
            running.deliver(() if error else running.future.result())
            self._running = None
        if error:
            raise error

    def when_done(self, call: Callable[[], object]) -> None:
        """Call `call` on the execution's thread when that ends, or at once if none is running."""
        if running := self._running:
            running.future.add_done_callback(lambda _: call())
        else:
            call()

    def finish(self) -> None:
        """Let the execution end, and leave its results or its error to `wait`."""
        if running := self._running:
            futures.wait([running.future])
