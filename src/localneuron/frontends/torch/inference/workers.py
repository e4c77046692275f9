"""Share some calls between the calling thread and a few helpers that the whole process has in common."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch

from localneuron import settings

_Task = tuple[int, Callable[[], Any]]


def host_threads() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return settings.THREADS.get() or usable


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, host_threads() - 1), thread_name_prefix="neuron-data-parallel")


def run_all(call: Callable[[Any], Any], items: Sequence[Any], threads: int) -> list:
    """The results in order. After a failure no further call starts, and the caller's own error wins."""
    results: list = [None] * len(items)
    # Helpers reach `call` through this queue alone, so an idle one keeps no dropped model loaded.
    waiting = deque((index, partial(call, item)) for index, item in enumerate(items))
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def take() -> _Task | None:
        with suppress(IndexError):
            return waiting.popleft()
        return None

    def work(task: _Task | None) -> None:
        try:
            while task is not None:
                results[task[0]] = task[1]()
                task = take()
        finally:
            waiting.clear()

    def assist() -> None:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad):
            work(take())

    first = take()
    futures = [_helpers().submit(assist) for _ in range(min(threads, len(items)) - 1)]
    try:
        work(first)
    finally:
        # Helpers that are busy with other callers are not waited for.
        errors = [future.exception() for future in futures if not future.cancel()]
    for error in filter(None, errors):
        raise error
    return results
