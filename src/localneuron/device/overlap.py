"""Let one execution go on in the background, while the script records the next step."""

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
    def __init__(self) -> None:
        self._lock = fork_safe(threading.RLock())
        self._worker: futures.ThreadPoolExecutor | None = None
        self._running: _Running | None = None

    def start(
        self, compute: Callable[[Callable[[], None]], Sequence[Any]], deliver: Callable[[Sequence[Any]], None]
    ) -> None:
        """Return once `compute` has called its argument. `wait` later gives `deliver` the results, if any.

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
        """Raises, once, what the execution raised."""
        with self._lock:
            if (running := self._running) is None:
                return
            error = running.future.exception()  # Ctrl-C here leaves it running.
            running.deliver(() if error else running.future.result())
            self._running = None
        if error:
            raise error

    def when_done(self, call: Callable[[], object]) -> None:
        """Call it on the execution's thread as that ends, or at once if none is running."""
        if running := self._running:
            running.future.add_done_callback(lambda _: call())
        else:
            call()

    def finish(self) -> None:
        """Let the execution end, and leave its results or its error to `wait`."""
        if running := self._running:
            futures.wait([running.future])
