"""The native runtime: the cores behind the device indices, and the predicted time of what has run on them."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from localneuron import differences, events, settings
from localneuron.device.cores import Core
from localneuron.device.eager import Work as Work
from localneuron.device.simulation import Simulation
from localneuron.errors import DeviceValueError, Source, user_source
from localneuron.simulations import current_events, current_simulation

_FORKED = differences.Refusal(
    "The `neuron` device in a process that was forked after the runtime had started.",
    "real library",
    fix="Start the processes with the 'spawn' method, or keep device tensors out of them.",
)
differences.Harmless(
    "An operator on the `neuron` device has finished when it returns, as under `NEURON_LAUNCH_BLOCKING=1`. "
    "So its error comes at its own line, and streams keep the program's order.",
    "manual",
)


@dataclass(eq=False, slots=True)
class Plan:
    """What the calls with one signature do."""

    work: Work
    core: Core
    run: Callable[..., Any] | None = None  # Without one, the CPU kernel is all that a call needs.
    shape: tuple[int, ...] = ()  # Of its first tensor.
    device: int = 0
    calls: int = 0  # Those that took the quick way since the last `settle`.


Watcher = Callable[[Plan, Source | None], None]


class _Thread(threading.local):
    device: int | None = None  # The one that it has chosen.


class _Process:
    """What each operator needs at once. It is that of the runtime that was last used."""

    def __init__(self) -> None:
        self.has_started = self.is_in_bad_fork = self.shapes_only = False
        self.watcher: Watcher | None = None  # Beside those of the runtime.
        self.thread = _Thread()
        self.worker: settings.LocalWorker | None = None
        self.allocator: Any = None
        self.quick: dict[Hashable, Plan] = {}  # The plans whose calls nobody watches, by signature.
        self.called: list[Plan] = []  # Those that have `calls`.

    def index(self, named: int | None = None) -> int:
        """Return the index of a device, or of the current one. A worker has one, whichever index names it."""
        if self.worker:
            return self.worker.rank
        return self.thread.device or 0 if named is None else named

    def forget(self) -> None:
        self.quick.clear()
        self.allocator = None

    def on_fork(self, _: events.Forked) -> None:
        self.is_in_bad_fork = self.has_started
        self.called.clear()
        self.forget()


process = _Process()


class Runtime:
    """One simulation's `neuron` devices."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self.plans: dict[Hashable, Plan] = {}  # By operator, layouts and options.
        self.compiled: dict[Hashable, Any] = {}  # By operator, shapes, dtypes and options.
        self.watchers: list[Watcher] = []
        self.calls: Counter[Work] = Counter()  # Up to the last `settle`, as is `seconds`.
        self.seconds, self._executions = 0.0, 0
        self.worker: settings.LocalWorker | None = None
        self.is_started = False

    def device_count(self) -> int:
        return self.worker.size if self.worker else self.simulation.cores.visible_count

    def start(self, as_worker: bool = False) -> None:
        """Take the visible cores. A worker takes only that of its local rank, which becomes its default."""
        if process.is_in_bad_fork:
            raise _FORKED.error(
                "Cannot re-initialize Neuron runtime in forked subprocess. To use Neuron with "
                "multiprocessing, you must use the 'spawn' start method",
                cause="the parent process had used the device before it forked",
            )
        with self.simulation.cores.lock:
            if not self.is_started:
                self.simulation.acquire_cores(as_worker)
                self.worker = settings.local_worker() if as_worker else None
                self.simulation.events.subscribe(self._stop, events.CoresReleased)
                self.is_started = process.has_started = True
                process.forget()
        process.worker, process.shapes_only = self.worker, self.simulation.shapes_only

    def _stop(self, _: events.CoresReleased) -> None:
        self.simulation.events.unsubscribe(self._stop)
        self.forget_plans()
        self.compiled.clear()
        self.is_started, process.worker = False, None

    def forget_plans(self) -> None:
        self.settle()
        process.forget()
        self.plans.clear()

    def core(self, index: int) -> Core:
        """Return the core of `neuron:index`. A worker has one, whichever index names it."""
        self.start()
        held = self.simulation.cores.held
        check_index(index, self.worker.size if self.worker else len(held))
        return held[0 if self.worker else index]

    def launch(self, plan: Plan) -> None:
        """Count one call, and show it to the watchers."""
        if self.watchers or process.watcher:
            source = user_source()
            for watcher in filter(None, (*self.watchers, process.watcher)):
                watcher(plan, source)
        self._count(plan, 1)

    def _count(self, plan: Plan, calls: int) -> None:
        """Add calls to the clock, and to the counters that the monitors read."""
        work = plan.work
        self.calls[work] += calls
        self._executions += calls * (work.kind == "execution")
        self.seconds += calls * work.cost.total_seconds
        if work.cost.device_seconds:
            plan.core.meter.executed_many(work.cost, calls)

    def settle(self) -> None:
        """Count the calls that took the quick way."""
        while process.called:
            plan = process.called.pop()
            calls, plan.calls = plan.calls, 0
            self._count(plan, calls)

    def executions(self) -> int:
        """The number of eager operators that have been launched."""
        self.settle()
        return self._executions

    def clock(self) -> float:
        """The predicted seconds of all the eager operators so far."""
        self.settle()
        return self.seconds

    @contextmanager
    def watching(self, watcher: Watcher) -> Iterator[None]:
        """Call `watcher` before each operator in the block, with its line. That slows each call."""
        self.watchers.append(watcher)
        process.quick.clear()
        try:
            yield
        finally:
            self.watchers.remove(watcher)


def check_index(index: int, count: int) -> None:
    if not 0 <= index < count:
        raise DeviceValueError(
            f"Invalid device id: {index}. Valid range is 0 to {count - 1}",
            cause=f"this process sees {count} logical NeuronCores",
            fix=f"Use one of those, or change {settings.RT_VISIBLE_CORES.name} or {settings.INSTANCE.name}.",
        )


def current() -> Runtime:
    return current_simulation().cache(Runtime)


def set_standing_watcher(watcher: Watcher | None) -> None:
    """Set the watcher that outlasts a simulation, which is the journal's."""
    process.watcher = watcher
    process.quick.clear()


def follow_forks() -> None:
    current_events().subscribe(process.on_fork, events.Forked)
