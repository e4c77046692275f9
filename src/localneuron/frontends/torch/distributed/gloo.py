"""The transport between processes: one gloo group for each set of ranks that runs a collective."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from localneuron.device.collectives.job import Job, wait_until
from localneuron.frontends.torch import private

_NO_TIMEOUT = timedelta(days=24)  # The job decides when to give up.
_POLL_INTERVAL = timedelta(seconds=0.25)  # Python handles signals between polls.
_COMBINERS = {
    "add": dist.ReduceOp.SUM,
    "multiply": dist.ReduceOp.PRODUCT,
    "and": dist.ReduceOp.BAND,
    "or": dist.ReduceOp.BOR,
    "xor": dist.ReduceOp.BXOR,
    "minimum": dist.ReduceOp.MIN,
    "maximum": dist.ReduceOp.MAX,
}


class _GroupStore(dist.Store):
    """The store through which a group's ranks connect. Unlike one on rank 0, it needs no outside rank."""

    def __init__(self, job: Job, ranks: Sequence[int]) -> None:
        super().__init__()
        self._job, self._ranks = job, ranks

    def set(self, key: str, value: Any) -> None:
        self._job.publish(f"{self._ranks}/{key}", bytes(value), self._ranks)

    def get(self, key: str) -> bytes:
        return self._job.note(f"{self._ranks}/{key}", self._ranks)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)


class GlooChannel:
    def __init__(self, job: Job, host: str, ranks: tuple[int, ...]) -> None:
        """Connect to `ranks`, listening only on `host`."""
        self._job, self._ranks, self._store = job, ranks, _GroupStore(job, ranks)
        try:
            self._group = private.gloo_group(
                self._store, ranks.index(job.rank), len(ranks), host, _NO_TIMEOUT
            )
        except (RuntimeError, ConnectionError) as error:
            job.fail_transfer(ranks, str(error))

    def _run(self, start: Callable[..., Any], *arguments: Any) -> None:
        with private.plain_dispatch():
            work = start(*arguments)

        def is_done() -> bool:
            with suppress(RuntimeError):
                work.wait(_POLL_INTERVAL)
            return work.is_completed()

        try:
            wait_until(is_done, self._job, self._ranks)
        except BaseException:
            # Freeing the group would wait for this transfer, and so keep the process from ending.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            raise
        try:
            work.wait()
        except RuntimeError as error:
            self._job.fail_transfer(self._ranks, str(error))

    def all_reduce(self, combiner: str, array: np.ndarray) -> None:
        self._run(self._group.allreduce, torch.from_numpy(array), _COMBINERS[combiner])

    def broadcast(self, array: np.ndarray, root: int) -> None:
        self._run(self._group.broadcast, torch.from_numpy(array), root)

    def all_gather(self, out: np.ndarray, array: np.ndarray) -> None:
        parts = list(torch.from_numpy(out).chunk(len(self._ranks)))
        self._run(self._group.allgather, [parts], [torch.from_numpy(array)])

    def all_to_all(
        self, out: np.ndarray, array: np.ndarray, received: Sequence[int], sent: Sequence[int]
    ) -> None:
        self._run(self._group.alltoall_base, torch.from_numpy(out), torch.from_numpy(array), received, sent)
