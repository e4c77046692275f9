"""`xmp`: start a job's workers without `torchrun`."""

import multiprocessing
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from localneuron import settings
from localneuron.errors import DeviceError, DeviceValueError
from localneuron.frontends.torch.training import devices, world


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
    """Call `fn(index, *args)` in a new process for each core, or with `nprocs=1` in this one."""
    if nprocs == 1:
        return _work(fn, 0, args)
    if nprocs is not None:
        raise DeviceValueError(
            f"Unsupported nprocs ({nprocs}). Please use nprocs=1 or None (default). If None, spawn will use "
            "all available devices. Use the environment variable X_NUM_DEVICES (where X is the device type) "
            "to limit the number of devices used.",
            cause="the number of workers comes from the environment",
            fix=f"Leave nprocs out, and set {settings.CORE_NUM_DEVICES.name}.",
        )
    count = settings.CORE_NUM_DEVICES if settings.CORE_NUM_DEVICES.get() else settings.NUM_DEVICES
    world.check_size(count.get() or 1, count.name)
    if devices.is_initialized():
        raise DeviceError(
            "Runtime is already initialized. Do not use the XLA device before calling xmp.spawn.",
            cause="this process holds a core, which its workers would need",
            fix="Call xm.xla_device() only inside the function that is spawned.",
        )
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as pool:
        pool.submit(_work, fn, 0, args).result()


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
    """Lets workers take turns at something, such as a download."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), ()  # A spawned worker is alone, so a lock of its own serves.

    def run(self, fn: Callable[[], Any]) -> Any:
        world.group()
        with self._lock:
            return fn()
