"""Functions that wait for the next step, so that reading their tensors cuts no graph."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

# Each waiting closure keeps its tensors in device memory, so the loop is held back beyond this.
_MOST_IN_FLIGHT = 100

_waiting: deque[tuple[Callable[[], Any], bool]] = deque()
_in_flight: deque[Future[Any]] = deque()
_worker: ThreadPoolExecutor | None = None
_WORKER_NAME = "step-closures"


def add_step_closure(closure: Callable[..., Any], args: Sequence[Any] = (), run_async: bool = False) -> None:
    """Call `closure(*args)` once, after the next step; with `run_async`, on one other thread."""
    if not callable(closure):
        raise TypeError(f"closure must be callable, got {type(closure).__name__}")
    _waiting.append((partial(closure, *args), run_async))


def run_waiting() -> None:
    """The error of an asynchronous closure is raised here, at a later step."""
    global _worker
    if threading.current_thread().name.startswith(_WORKER_NAME):
        return
    _collect(_MOST_IN_FLIGHT)
    due = [_waiting.popleft() for _ in range(len(_waiting))]  # A closure may mark a step, or add another.
    for closure, is_async in due:
        if is_async:
            _worker = _worker or ThreadPoolExecutor(1, _WORKER_NAME)
            _in_flight.append(_worker.submit(closure))
        else:
            closure()


def _collect(most_left: int) -> None:
    while _in_flight and (len(_in_flight) > most_left or _in_flight[0].done()):
        _in_flight.popleft().result()


def finish() -> None:
    _collect(0)


def _after_fork() -> None:
    global _worker
    _worker = None
    _waiting.clear()
    _in_flight.clear()


atexit.register(finish)
os.register_at_fork(after_in_child=_after_fork)
