"""Run jobs side by side. Each has its own process, so one that is killed takes no other with it."""

import importlib
import multiprocessing
import os
import time
from collections import deque
from collections.abc import Generator, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from localneuron.cli.neuron_parallel_compile import worker
from localneuron.cli.neuron_parallel_compile.log import log
from localneuron.cli.neuron_parallel_compile.worker import Job
from localneuron.targets.chips import GiB

_BYTES_PER_WORKER = 2 * GiB


class Outcome(NamedTuple):
    job: Job
    succeeded: bool
    retries: int
    seconds: float


class _Attempt(NamedTuple):
    job: Job
    retries: int
    process: BaseProcess
    started: float


def default_size() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory // _BYTES_PER_WORKER))


def run(jobs: Sequence[Job], size: int, most_retries: int) -> Generator[Outcome, None, None]:
    """Each job's last outcome, as it comes. `size` threads work in all: fewer jobs than that share them."""
    # This process never starts XLA, so it can fork, and workers need import nothing.
    context = multiprocessing.get_context("fork")
    if jobs:
        importlib.import_module("jax")  # jaxlib does, when it starts.
    threads = max(1, size // max(1, len(jobs)))
    waiting = deque((job, 0) for job in jobs)
    running: dict[Any, _Attempt] = {}
    try:
        while waiting or running:
            while waiting and len(running) < size:
                job, retries = waiting.popleft()
                answer, sender = context.Pipe(duplex=False)
                process = context.Process(target=worker.main, args=(job, threads, sender))
                process.start()
                running[answer] = _Attempt(job, retries, process, time.monotonic())
                sender.close()
            for ready in wait(list(running)):
                job, retries, ended, started = running[ready]
                error = _error_of(ready, ended)
                del running[ready]
                if error:
                    log.error("%s", error)
                if error and retries < most_retries:
                    waiting.append((job._replace(retries_failure=True), retries + 1))
                else:
                    yield Outcome(job, not error, retries, time.monotonic() - started)
    finally:
        for attempt in running.values():
            attempt.process.terminate()
            attempt.process.join()


def _error_of(answer: Any, process: BaseProcess) -> str:
    try:
        with answer:
            error = answer.recv()
    except EOFError:
        error = None
    process.join()
    if error is not None:
        return error
    return (
        f"parallel compilation with neuronx-cc exited with error.Received error code: {process.exitcode}\n"
        "[localneuron] A worker died, which says nothing about the device. If the host ran out of memory, "
        "lower --num_parallel."
    )
