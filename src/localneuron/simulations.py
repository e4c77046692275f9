"""The process's current `Simulation`, and the one rule by which it gets a new one.

A simulation lasts until the process forks, or a setting that it was made from changes, since scripts and
tests set variables after their imports. Observers and injected faults pass to the next one.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from localneuron import events, settings
from localneuron.device.faults import Injections
from localneuron.device.instance import Instance
from localneuron.device.simulation import Simulation
from localneuron.events import EventBus
from localneuron.locks import fork_safe
from localneuron.observe import journal
from localneuron.observe.activity.publisher import Publisher
from localneuron.observe.profiles.profiler import Profiler
from localneuron.targets import releases

_NAMES = tuple(setting.name for setting in (*Instance.SETTINGS, settings.DRY))


class _Process:
    def __init__(self) -> None:
        self.events, self.faults = EventBus(), Injections()
        self.lock = fork_safe(threading.RLock())
        self.simulation: Simulation | None = None
        self.made_from: list[str | None] = []
        self.events.observer(Publisher)
        self.events.observer(Profiler)

    def current(self) -> Simulation:
        values = list(map(os.environ.get, _NAMES))
        with self.lock:
            if self.simulation is None or values != self.made_from:
                old, instance = self.simulation, Instance.from_settings()
                mode = releases.selected(), settings.DRY.get()
                if (
                    old is None
                    or not old.instance.is_same(instance)
                    or (old.release, old.shapes_only) != mode
                ):
                    self.simulation = Simulation(instance, *mode, self.events, self.faults)
                    if old:
                        old.close()
                self.made_from = values
            assert self.simulation
            return self.simulation

    def before_fork(self) -> None:
        """A child may read tensors, and has no thread to finish them."""
        if self.simulation:
            self.simulation.background.finish()

    def after_fork(self) -> None:
        parents, self.simulation = self.simulation, None
        if parents:
            parents.cores.abandon()
        self.events.announce(events.Forked())


_process = _Process()
_chosen: ContextVar[Simulation | None] = ContextVar("simulation", default=None)
os.register_at_fork(before=_process.before_fork, after_in_child=_process.after_fork)


def current_simulation() -> Simulation:
    return _chosen.get() or _process.current()


def current_events() -> EventBus:
    """The current simulation's, without a look at the settings: for imports, and for each operator."""
    return chosen.events if (chosen := _chosen.get()) else _process.events


@contextmanager
def using(simulation: Simulation) -> Iterator[Simulation]:
    """Make `simulation` this thread's current one for a block, and then close it."""
    token = _chosen.set(simulation)
    try:
        yield simulation
    finally:
        _chosen.reset(token)
        simulation.close()


def holds_cores() -> bool:
    """Whether the process holds cores, whatever the settings say now."""
    return bool(_process.simulation and _process.simulation.cores.held)


def release_cores() -> None:
    """Give back the cores that the process holds, whatever the settings say now."""
    if _process.simulation:
        _process.simulation.close()


def follow_journal_setting() -> None:
    """Start, move or end this process's journal, as `LOCALNEURON_JOURNAL` says now."""
    held = _process.simulation.cores.held if _process.simulation else ()
    journal.follow_setting(_process.events, held)
