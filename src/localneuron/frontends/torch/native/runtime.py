"""The native runtime: the cores behind the device indices, and the predicted time of what has run on them."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from localneuron import differences, events, settings
from localneuron.device.cores import Core
from localneuron.device.counters import Cost
from localneuron.device.simulation import Simulation
from localneuron.errors import DeviceValueError, Source, user_source
from localneuron.frontends.torch.native import backend
from localneuron.locks import fork_safe
from localneuron.simulations import current_events, current_simulation

_FORKED = differences.Refusal(
    "The `neuron` device in a process that was forked after the runtime had started.",
    "real library",
    fix="Start the processes with the 'spawn' method, or keep device tensors out of them.",
)
differences.Harmless(
    "An operator on the `neuron` device has finished when it returns, as under `NEURON_LAUNCH_BLOCKING=1`. "
    "So "
    "its error comes at its own line, and streams keep the program's order.",
    "manual",
)


@dataclass(frozen=True, eq=False)
class Work:
    """What one call of an operator costs, by prediction."""

    kind: Literal["execution", "fallback", "upload", "download", "graph", "kernel", "collective"]
    name: str  # Such as `aten::add.Tensor`.
    operands: str  # Such as `f32[8, 128], f32[128]`.
    cost: Cost  # Its `total_seconds` are what it adds to a queue of calls.
    nbytes: int = 0  # Moved between the host and the device.


@dataclass(frozen=True, eq=False)
class Plan:
    """What the calls with one signature do."""

    work: Work
    core: Core
    run: Callable[..., Any] | None = None  # Without one, the CPU kernel needs no help from Python.


Watcher = Callable[[Plan, Source | None], None]


class _Process:
    has_started = is_in_bad_fork = False

    def on_fork(self, _: events.Forked) -> None:
        self.is_in_bad_fork = self.has_started
        backend.call("forget_signatures")


process = _Process()


class Runtime:
    """One simulation's `neuron` devices."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self.lock = fork_safe(threading.RLock())
        self.plans: dict[int, Plan] = {}  # By the number that the backend gives a signature.
        self.compiled: dict[Hashable, Any] = {}  # By operator, shapes, dtypes and options.
        self.watchers: list[Watcher] = []
        self.calls: Counter[Work] = Counter()  # Up to the last `settle`, as is `seconds`.
        self.seconds = 0.0
        self.worker: settings.LocalWorker | None = None
        self.is_started = False

    def device_count(self) -> int:
        count = self.worker.size if self.worker else self.simulation.cores.visible_count
        backend.call("set_devices", count, self.worker.rank if self.worker else 0)
        return count

    def start(self, as_worker: bool = False) -> None:
        """Take the visible cores. A worker takes only that of its local rank, which becomes its default."""
        if self.is_started:
            return
        if process.is_in_bad_fork:
            raise _FORKED.error(
                "Cannot re-initialize Neuron runtime in forked subprocess. To use Neuron with "
                "multiprocessing, "
                "you must use the 'spawn' start method",
                cause="the parent process had used the device before it forked",
            )
        with self.lock:
            self.simulation.acquire_cores(as_worker)
            self.worker = settings.local_worker() if as_worker else None
            self.device_count()
            backend.call("forget_signatures")
            backend.call("set_shapes_only", self.simulation.shapes_only)
            self.simulation.events.subscribe(self._stop, events.CoresReleased)
            self.is_started = process.has_started = True

    def _stop(self, _: events.CoresReleased) -> None:
        self.simulation.events.unsubscribe(self._stop)
        self.forget_plans()
        self.compiled.clear()
        self.is_started = False

    def forget_plans(self) -> None:
        self.settle()
        backend.call("forget_signatures")
        self.plans.clear()

    def core(self, index: int) -> Core:
        """Return the core of `neuron:index`. A worker has one, whichever index names it."""
        self.start()
        held = self.simulation.cores.held
        check_index(index, self.worker.size if self.worker else len(held))
        return held[0 if self.worker else index]

    def launch(self, plan: Plan) -> None:
        """Count one call, and show it to the watchers."""
        if self.watchers:
            source = user_source()
            for watcher in self.watchers:
                watcher(plan, source)
        self._count(plan, 1)

    def _count(self, plan: Plan, calls: int) -> None:
        """Add calls to the clock, and to the counters that the monitors read."""
        work = plan.work
        self.calls[work] += calls
        self.seconds += calls * work.cost.total_seconds
        if work.cost.device_seconds:
            plan.core.meter.executed_many(work.cost, calls)

    def settle(self) -> None:
        """Count the calls that the backend has made without Python."""
        for number, calls in backend.rows("take_calls", 2):
            if plan := self.plans.get(number):
                self._count(plan, calls)

    def clock(self) -> float:
        """The predicted seconds of all the eager operators so far."""
        self.settle()
        return self.seconds

    @contextmanager
    def watching(self, watcher: Watcher) -> Iterator[None]:
        """Call `watcher` before each operator in the block, with its line. That slows each call."""
        self.watchers.append(watcher)
        backend.call("watch_calls", True)
        try:
            yield
        finally:
            self.watchers.remove(watcher)
            backend.call("watch_calls", bool(self.watchers))


def check_index(index: int, count: int) -> None:
    if not 0 <= index < count:
        raise DeviceValueError(
            f"Invalid device id: {index}. Valid range is 0 to {count - 1}",
            cause=f"this process sees {count} logical NeuronCores",
            fix=f"Use one of those, or change {settings.RT_VISIBLE_CORES.name} or {settings.INSTANCE.name}.",
        )


def current() -> Runtime:
    return current_simulation().cache(Runtime)


def follow_forks() -> None:
    current_events().subscribe(process.on_fork, events.Forked)
