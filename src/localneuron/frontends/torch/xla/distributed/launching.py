"""`xmp`: start a job's workers without `torchrun`."""

import fcntl
import os
import pickle
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from localneuron import differences, settings
from localneuron.device import state
from localneuron.errors import DeviceValueError
from localneuron.frontends.torch.xla import devices, world
from localneuron.frontends.torch.xla.distributed import spawning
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
    spawning.run(fn, args, settings.CORE_NUM_DEVICES.get() or settings.NUM_DEVICES.get() or 1, start_method)


def _keep_result(index: int, call: Callable[[], Any], folder: str) -> None:
    Path(folder, str(index)).write_bytes(pickle.dumps(call()))


def run_multiprocess(
    fn: Callable[..., Any], *args: Any, start_method: str = "spawn", **kwargs: Any
) -> dict[int, Any]:
    """Each rank's result of `fn(*args, **kwargs)`, from a new process for each core."""
    with tempfile.TemporaryDirectory(prefix="localneuron-") as folder:  # Only this user can write to it.
        _in_new_processes(_keep_result, (partial(fn, *args, **kwargs), folder), start_method)
        return {int(path.name): pickle.loads(path.read_bytes()) for path in sorted(Path(folder).iterdir())}


def launch(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    """As `spawn`, unless `torchrun` has started the workers already."""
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
