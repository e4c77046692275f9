"""All that a process knows about its simulated instance."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from localneuron import settings
from localneuron.device import core_table
from localneuron.device.cores import Core, CorePool
from localneuron.device.faults import Injections
from localneuron.device.instance import Instance
from localneuron.device.overlap import Background
from localneuron.errors import DeviceError
from localneuron.events import EventBus, Starting
from localneuron.runtime_log import check_settings
from localneuron.targets.releases import Release

if TYPE_CHECKING:
    from localneuron.host.executors import Executor

_Cache = TypeVar("_Cache")


class Simulation:
    """The instance, the release, the cores held, the executor, the caches and the observers.

    Front ends get the process's from `simulations.current_simulation`, and hand it down.
    """

    def __init__(
        self,
        instance: Instance,
        release: Release,
        shapes_only: bool = False,
        events: EventBus | None = None,
        faults: Injections | None = None,
    ) -> None:
        self.instance, self.release, self.shapes_only = instance, release, shapes_only
        self.events, self.faults = events or EventBus(), faults or Injections()
        self.cores = CorePool(instance, self.events)
        self.background = Background()
        self._caches: dict[Any, Any] = {}

    @cached_property
    def executor(self) -> "Executor":
        from localneuron.host import executors  # It imports XLA, which monitors do not need.

        return executors.ShapesOnlyExecutor() if self.shapes_only else executors.Executor()

    @property
    def core_table(self) -> core_table.CoreTable:
        return core_table.of(self.instance)

    def cache(self, kind: Callable[["Simulation"], _Cache]) -> _Cache:
        """Return this simulation's one object of a class, and make it on first use."""
        if kind not in self._caches:
            self._caches.setdefault(kind, kind(self))
        return self._caches[kind]

    def acquire_cores(self, as_worker: bool = False) -> tuple[Core, ...]:
        """Start the runtime, which takes its cores, unless it runs already."""
        with self.cores.lock:
            if not self.cores.held:
                check_settings()
                self.faults.read_setting()
                self.events.announce(Starting(self.instance))
                self.cores.take(as_worker)
            return self.cores.held

    def worker_core(self) -> Core:
        """Return a training process's one core: that of its local rank, or the first free one."""
        if held := self.cores.held:
            return held[0]
        from localneuron.host import xla

        xla.check_process()
        if settings.NUM_DEVICES.get() == 0:
            raise DeviceError(
                "No XLA device is available",
                cause=f"{settings.NUM_DEVICES.name} is 0",
                fix="Unset it, or keep the tensors on the CPU.",
            )
        return self.acquire_cores(as_worker=True)[0]

    def close(self) -> None:
        """Give the cores back. Models load again, on whichever simulation is current at their next call."""
        self.background.finish()
        self.cores.release()
