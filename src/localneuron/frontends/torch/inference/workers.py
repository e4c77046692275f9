"""Share some calls between the calling thread and a few helpers that the whole process has in common."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from localneuron import settings


def host_threads() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return settings.THREADS.get() or usable


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, host_threads() - 1), thread_name_prefix="neuron-data-parallel")


def run_all(call: Callable[[Any], Any], items: Sequence[Any], threads: int) -> list:
    """The results in order. After a failure no further call starts, and the caller's own error wins."""
    results: list = [None] * len(items)
    waiting = deque(range(1, len(items)))
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def take() -> int | None:
        with suppress(IndexError):
            return waiting.popleft()
        return None

    def work(index: int | None) -> None:
        try:
            while index is not None:
                results[index] = call(items[index])
                index = take()
        finally:
            waiting.clear()

    def assist() -> None:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad):
            work(take())

    futures = [_helpers().submit(assist) for _ in range(min(threads, len(items)) - 1)]
    try:
        work(0)
    finally:
        # Helpers that are busy with other callers are not waited for.
        errors = [future.exception() for future in futures if not future.cancel()]
    for error in filter(None, errors):
        raise error
    return results
