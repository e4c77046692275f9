"""Run a function in a new process for each worker. When one fails, none is left behind."""

import ctypes
import multiprocessing
import os
import pickle
import secrets
import signal
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from localneuron import settings
from localneuron.errors import HostError
from localneuron.frontends.torch.xla import closures, devices
from localneuron.frontends.torch.xla.distributed import membership
from localneuron.network import LOOPBACK, reserved_port

_GRACE_SECONDS = 10
_SET_PARENT_DEATH_SIGNAL = 1


class WorkerTraceback(Exception):
    """Where an error was raised in its worker."""


def _work(
    fn: Callable[..., Any], index: int, args: Sequence[Any], variables: Mapping[str, str], parent: Connection
) -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
    os.environ.update(variables, RANK=str(index), LOCAL_RANK=str(index))
    failure = None
    try:
        devices.xla_device()
        if settings.WORLD_SIZE.get() > 1:
            membership.member()
        fn(index, *args)
        closures.finish()
    except (Exception, KeyboardInterrupt) as error:
        failure = error
        # Before the others hear of it, so that the parent gets the first error first.
        parent.send((_portable(error), traceback.format_exc()))
        sys.exit(1)
    finally:
        membership.leave(failure)  # A forked worker runs no exit handlers.


def _portable(error: BaseException) -> BaseException:
    with suppress(Exception):
        return pickle.loads(pickle.dumps(error))
    return RuntimeError(f"{type(error).__name__}: {error}")


def _variables(count: int, master: int, root: int) -> dict[str, str]:
    """A new secret and what torchrun would set, where the user has set nothing."""
    defaults = {
        settings.JOB_SECRET.name: secrets.token_hex(32),
        settings.MASTER_ADDR.name: LOOPBACK,
        settings.MASTER_PORT.name: str(master),
        settings.RT_ROOT_COMM_ID.name: f"{LOOPBACK}:{root}",
    }
    sizes = dict.fromkeys((settings.WORLD_SIZE.name, settings.LOCAL_WORLD_SIZE.name), str(count))
    return {name: value for name, value in defaults.items() if name not in os.environ} | sizes


def run(fn: Callable[..., Any], args: Sequence[Any], count: int, start_method: str) -> None:
    """Raises the first worker's error that comes."""
    with reserved_port() as master, reserved_port() as root:
        _run(fn, args, count, multiprocessing.get_context(start_method), _variables(count, master, root))


def _run(
    fn: Callable[..., Any], args: Sequence[Any], count: int, context: Any, variables: Mapping[str, str]
) -> None:
    workers, reports = [], []
    try:
        for index in range(count):
            report, theirs = context.Pipe(duplex=False)
            worker = context.Process(target=_work, args=(fn, index, args, variables, theirs))
            worker.start()
            theirs.close()
            workers.append(worker)
            reports.append(report)
        _watch(workers, reports)
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join(_GRACE_SECONDS)
            worker.kill()
            worker.join()


def _watch(workers: Sequence[Any], reports: Sequence[Connection]) -> None:
    running, unread = dict(enumerate(workers)), dict(enumerate(reports))
    while running:
        # A worker's own children can keep its pipes open after it has died.
        ready = wait([*unread.values(), *(worker.sentinel for worker in running.values())], timeout=1)
        for rank in [rank for rank, report in unread.items() if report in ready]:
            with suppress(EOFError):
                error, text = unread.pop(rank).recv()
                raise error from WorkerTraceback(f"in rank {rank}\n{text}")
        for rank in [rank for rank, worker in running.items() if worker.exitcode is not None]:
            if rank in unread and unread[rank].poll():
                continue
            if status := running.pop(rank).exitcode:
                how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
                raise HostError(
                    f"Rank {rank} {how}", cause="it raised no error; the other ranks were stopped"
                )
