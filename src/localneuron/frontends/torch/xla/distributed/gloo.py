"""The transport between processes: one gloo group for each set of ranks that has met."""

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

_NEVER = timedelta(days=24)  # The job decides when to give up.
_GLANCE = timedelta(seconds=0.25)  # Signals are handled between two.
_COMBINERS = {
    "add": dist.ReduceOp.SUM,
    "multiply": dist.ReduceOp.PRODUCT,
    "and": dist.ReduceOp.BAND,
    "or": dist.ReduceOp.BOR,
    "minimum": dist.ReduceOp.MIN,
    "maximum": dist.ReduceOp.MAX,
}


class _Notes(dist.Store):
    """Where a group's ranks find each other. Unlike a store on rank 0, it needs no rank outside it."""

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
        """`host` is the only address that it listens on."""
        self._job, self._ranks, self._notes = job, ranks, _Notes(job, ranks)
        try:
            self._group = private.gloo_group(self._notes, ranks.index(job.rank), len(ranks), host, _NEVER)
        except (RuntimeError, ConnectionError) as error:
            job.fail_transfer(ranks, str(error))

    def _run(self, start: Callable[..., Any], *arguments: Any) -> None:
        with private.plain_dispatch():
            work = start(*arguments)

        def is_done() -> bool:
            with suppress(RuntimeError):
                work.wait(_GLANCE)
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
