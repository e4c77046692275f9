"""Let one execution go on in the background, while the script records the next step."""

import atexit
import os
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, NamedTuple


class _Running(NamedTuple):
    future: futures.Future[Sequence[Any]]
    deliver: Callable[[Sequence[Any]], None]


_lock = threading.RLock()
_worker: futures.ThreadPoolExecutor | None = None
_running: _Running | None = None


def start(
    compute: Callable[[Callable[[], None]], Sequence[Any]], deliver: Callable[[Sequence[Any]], None]
) -> None:
    """Return once `compute` has called its argument. `wait` later gives `deliver` the results, if any.

    What fails before that call is raised here.
    """
    global _worker, _running
    with _lock:
        wait()
        _worker = _worker or futures.ThreadPoolExecutor(1, "execution")
        has_begun = threading.Event()
        try:
            future = _worker.submit(compute, has_begun.set)
        except RuntimeError:  # The interpreter is ending, and starts no thread.
            return deliver(compute(has_begun.set))
        _running = _Running(future, deliver)
        future.add_done_callback(lambda _: has_begun.set())
        has_begun.wait()
        if future.done():
            wait()


def wait() -> None:
    """Raises, once, what the execution raised."""
    global _running
    with _lock:
        if _running is None:
            return
        error = _running.future.exception()  # Ctrl-C here leaves it running.
        _running.deliver(() if error else _running.future.result())
        _running = None
    if error:
        raise error


def when_done(call: Callable[[], object]) -> None:
    """Call it on the execution's thread as that ends, or at once if none is running."""
    if running := _running:
        running.future.add_done_callback(lambda _: call())
    else:
        call()


def _before_fork() -> None:
    """A child may read tensors, and has no thread to finish them."""
    if running := _running:
        futures.wait([running.future])


def _after_fork() -> None:
    global _lock, _worker
    _lock, _worker = threading.RLock(), None


atexit.register(wait)
os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
