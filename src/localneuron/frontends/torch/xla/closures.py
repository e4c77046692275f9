"""Step closures: functions that run after the next step, when reading their tensors causes no graph break."""

import atexit
import ctypes
import multiprocessing.util
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial
from typing import Any

from localneuron import events
from localneuron.simulations import current_events

# Each unfinished closure keeps its tensors in device memory, so the loop waits beyond this number.
_MAX_IN_FLIGHT = 100
_THREAD_NAME = "step-closures"
_AFTER_OTHER_FINALIZERS = -1000


class _StepClosures:
    """The closures of this process. They outlast a change of instance, so that no save is dropped."""

    def __init__(self) -> None:
        self.reset()

    def reset(self, _: object = None) -> None:
        self.waiting: deque[tuple[Callable[[], Any], bool]] = deque()
        self._in_flight: deque[futures.Future[Any]] = deque()
        self._executor: futures.ThreadPoolExecutor | None = None

    def run_waiting(self) -> None:
        """Run or submit the waiting closures. An earlier asynchronous closure's error is raised here."""
        if threading.current_thread().name.startswith(_THREAD_NAME):
            return
        self._collect(_MAX_IN_FLIGHT)
        # Take them all first, because a closure may mark a step or add another closure.
        for closure, is_async in [self.waiting.popleft() for _ in range(len(self.waiting))]:
            if is_async:
                self._submit(closure)
            else:
                closure()

    def finish(self) -> None:
        """Wait for every asynchronous closure, and raise the first error."""
        futures.wait(self._in_flight)
        self._collect(0)

    def _submit(self, closure: Callable[[], Any]) -> None:
        if self._executor is None:
            self._executor = futures.ThreadPoolExecutor(1, _THREAD_NAME)
            if multiprocessing.parent_process():  # A forked worker runs no `atexit` handlers.
                multiprocessing.util.Finalize(None, self._at_exit, exitpriority=_AFTER_OTHER_FINALIZERS)
            else:
                atexit.register(self._at_exit)
        self._in_flight.append(self._executor.submit(closure))

    def _collect(self, max_left: int) -> None:
        while self._in_flight and (len(self._in_flight) > max_left or self._in_flight[0].done()):
            self._in_flight.popleft().result()

    def _at_exit(self) -> None:
        """Fail the process if a closure that no step has checked has failed, such as a final save."""
        try:
            self.finish()
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            if multiprocessing.parent_process():
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(1)
            # Python has chosen its status already. libc calls this once Python has run the other exit
            # handlers and flushed the script's files, both of which `os._exit` would skip.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


_closures = _StepClosures()
current_events().subscribe(_closures.reset, events.Forked)
run_waiting, finish = _closures.run_waiting, _closures.finish


def add_step_closure(closure: Callable[..., Any], args: Sequence[Any] = (), run_async: bool = False) -> None:
    """Call `closure(*args)` once, after the next step. With `run_async`, call it on a background thread."""
    if not callable(closure):
        raise TypeError(f"closure must be callable, got {type(closure).__name__}")
    _closures.waiting.append((partial(closure, *args), run_async))
