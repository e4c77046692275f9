"""`xmp.spawn` and `torch_xla.launch`: start a process for each worker, and stop them all when one fails."""

import fcntl
import multiprocessing
import os
import pickle
import secrets
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from localneuron import differences, settings
from localneuron.device import state
from localneuron.errors import DeviceValueError, HostError
from localneuron.frontends.torch.distributed import membership
from localneuron.frontends.torch.xla import closures, devices, world
from localneuron.network import LOOPBACK, reserved_port
from localneuron.simulations import current_simulation

_NPROCS = differences.Refusal(
    "`xmp.spawn` takes only 1 or None as `nprocs`.", "manual", raises=DeviceValueError
)
_TOO_LATE = differences.Refusal(
    "`xmp.spawn` refuses to start once its process has used the device.", "real library"
)
differences.Matched("Under `torchrun`, `xmp.spawn` calls its function in the worker itself.")
differences.Matched("`join` and `daemon` of `xmp.spawn` have no effect.", "real library")


def _work(fn: Callable[..., Any], index: int, args: Sequence[Any]) -> None:
    devices.xla_device()
    fn(index, *args)


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Call `fn(index, *args)` in a new process for each core, or with `nprocs=1` or torchrun in this one."""
    if nprocs == 1:
        return _work(fn, 0, args)
    if nprocs is not None:
        raise _NPROCS.error(
            f"Unsupported nprocs ({nprocs}). Please use nprocs=1 or None (default). If None, spawn will use "
            "all available devices. Use the environment variable X_NUM_DEVICES (where X is the device type) "
            "to limit the number of devices used.",
            cause="the number of workers comes from the environment",
            fix=f"Leave nprocs out, and set {settings.CORE_NUM_DEVICES.name}.",
        )
    if torch.distributed.is_torchelastic_launched():
        return _work(fn, world.local_ordinal(), args)
    _in_new_processes(fn, args, start_method)


def _in_new_processes(fn: Callable[..., Any], args: Sequence[Any], start_method: str) -> None:
    if devices.is_initialized():
        raise _TOO_LATE.error(
            "Runtime is already initialized. Do not use the XLA device before calling xmp.spawn.",
            cause="this process holds a core, which its workers would need",
            fix="Call xm.xla_device() only inside the function that is spawned.",
        )
    run_workers(fn, args, num_local_processes(), start_method)


def num_local_processes() -> int:
    return settings.CORE_NUM_DEVICES.get() or settings.NUM_DEVICES.get() or 1


def initialize_multiprocess(local_rank: int, local_world_size: int) -> None:
    """Make this process a worker, for a program that starts its workers itself."""
    if not torch.distributed.is_torchelastic_launched():
        os.environ.update(dict.fromkeys((settings.RANK.name, settings.LOCAL_RANK.name), str(local_rank)))
        os.environ.update(_sizes(local_world_size))
    devices.xla_device()


def run_thread_per_device(
    local_rank: int, local_world_size: int, fn: Callable[[], Any], initializer_fn: Callable[[int, int], None]
) -> dict[int, Any]:
    """Initialize a worker, and return the result of `fn` by rank. It has one core, so needs no thread."""
    initializer_fn(local_rank, local_world_size)
    return {world.global_ordinal(): fn()}


def merge_replica_results(replica_results: Sequence[tuple[int, Any]]) -> dict[int, Any]:
    if len(merged := dict(replica_results)) < len(replica_results):
        raise AssertionError(f"Several results for one replica: {[rank for rank, _ in replica_results]}")
    return merged


def _keep_result(index: int, call: Callable[[], Any], folder: str) -> None:
    Path(folder, str(index)).write_bytes(pickle.dumps(call()))


def run_multiprocess(
    fn: Callable[..., Any], *args: Any, start_method: str = "spawn", **kwargs: Any
) -> dict[int, Any]:
    """Call `fn(*args, **kwargs)` in a new process for each core, and return each rank's result."""
    with tempfile.TemporaryDirectory(prefix="localneuron-") as folder:  # Only this user can write to it.
        _in_new_processes(_keep_result, (partial(fn, *args, **kwargs), folder), start_method)
        return {int(path.name): pickle.loads(path.read_bytes()) for path in sorted(Path(folder).iterdir())}


def launch(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    """Start the workers as `spawn` does, unless `torchrun` has started them already."""
    if torch.distributed.is_torchelastic_launched():
        _work(fn, world.local_ordinal(), args)
    else:
        spawn(fn, args, 1 if debug_single_process else None, start_method=start_method)


class MpModelWrapper:
    """Holds a model that was built before the workers started."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def to(self, device: devices.Device) -> torch.nn.Module:
        return self._model.to(device)


class MpSerialExecutor:
    """Lets a node's workers take turns at something, such as a download, however they were started."""

    def run(self, fn: Callable[[], Any]) -> Any:
        fd = state.open_file(current_simulation().instance.state_folder, "serial")
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            return fn()
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # A child that `fn` forked shares the lock.
            os.close(fd)


_GRACE_SECONDS = 10
_PARENT_POLL_SECONDS = 0.25


class WorkerTraceback(Exception):
    """The traceback of a worker's error, attached as its cause in the parent."""


def _end_with_parent(parent: int) -> None:
    """Give the cores back even if the parent is killed. An orphan gets a new parent."""
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def _worker_main(
    fn: Callable[..., Any], index: int, args: Sequence[Any], variables: Mapping[str, str], parent: Connection
) -> None:
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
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
        # Report it before leaving the job, so that the parent sees this error before those it causes.
        parent.send((_picklable(error), traceback.format_exc()))
        sys.exit(1)
    finally:
        membership.leave(failure)  # A forked worker runs no exit handlers.


def _picklable(error: BaseException) -> BaseException:
    with suppress(Exception):
        return pickle.loads(pickle.dumps(error))
    return RuntimeError(f"{type(error).__name__}: {error}")


def _sizes(count: int) -> dict[str, str]:
    return dict.fromkeys((settings.WORLD_SIZE.name, settings.LOCAL_WORLD_SIZE.name), str(count))


def _variables(count: int, master: int, root: int) -> dict[str, str]:
    """Return the workers' environment: a new secret and torchrun's variables, unless the user set them."""
    defaults = {
        settings.JOB_SECRET.name: secrets.token_hex(32),
        settings.MASTER_ADDR.name: LOOPBACK,
        settings.MASTER_PORT.name: str(master),
        settings.RT_ROOT_COMM_ID.name: f"{LOOPBACK}:{root}",
    }
    return {name: value for name, value in defaults.items() if name not in os.environ} | _sizes(count)


def run_workers(fn: Callable[..., Any], args: Sequence[Any], count: int, start_method: str) -> None:
    """Run `fn(rank, *args)` in `count` new processes, and raise the first error of any of them."""
    with reserved_port() as master, reserved_port() as root:
        _start_and_watch(
            fn, args, count, multiprocessing.get_context(start_method), _variables(count, master, root)
        )


def _start_and_watch(
    fn: Callable[..., Any], args: Sequence[Any], count: int, context: Any, variables: Mapping[str, str]
) -> None:
    workers, reports = [], []
    try:
        for index in range(count):
            report, theirs = context.Pipe(duplex=False)
            worker = context.Process(target=_worker_main, args=(fn, index, args, variables, theirs))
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
