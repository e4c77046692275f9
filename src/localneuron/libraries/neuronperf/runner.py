"""One copy of a model: load it, warm it up, and time its workers' inferences."""

import inspect
import itertools
import sys
import threading
import time
from array import array
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from localneuron.device import counters
from localneuron.simulations import current_simulation

Hook = Callable[..., Any] | None
PHASES = "env_setup load setup warmup input preprocess infer postprocess e2e worker".split()


@dataclass(frozen=True)
class Job:
    config: dict[str, Any]  # What the hooks are given, and the report starts from.
    load_fn: Callable[..., Any]
    inputs: Any
    duration: float  # 0 for no limit. With no `max_infers` either, each worker goes once through its data.
    max_infers: int
    env_setup_fn: Hook = None
    setup_fn: Hook = None
    preprocess_fn: Hook = None
    postprocess_fn: Hook = None
    dataset_loader_fn: Hook = None
    metrics: dict[str, Any] = field(default_factory=dict)
    target_column: int = -1


class Timer:
    def __init__(self) -> None:
        self.ends, self.seconds = array("d"), array("d")  # On the monotonic clock, which processes share.

    def add(self, start: float) -> float:
        self.ends.append(end := time.monotonic())
        self.seconds.append(end - start)
        return end

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.add(start)


class DeviceWork(NamedTuple):
    """The predicted seconds of one inference, on the busiest of its cores."""

    device: float
    host: float  # The launches and the transfers.
    cores: int


class Outcome(NamedTuple):
    timers: list[dict[str, Timer]]  # The copy's own, and then each worker's.
    work: DeviceWork | None
    records: list[dict[str, Any]]  # For each inference, what each metric made of it.


def _arguments(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _without_gradients() -> AbstractContextManager[Any]:
    return sys.modules["torch"].no_grad() if "torch" in sys.modules else nullcontext()


def _totals() -> dict[int, list[float]]:
    return {core.physical[0]: core.meter.totals() for core in current_simulation().cores.held}


def _work_since(before: dict[int, list[float]]) -> DeviceWork | None:
    if not (held := current_simulation().cores.held):
        return None
    readings, busy = counters.read(held[0].claim.table), []
    for core, totals in _totals().items():
        earlier = before.get(core, totals)
        first, last = int(earlier[counters.COMPLETED]), int(totals[counters.COMPLETED])
        if kept := readings[core].latencies(first, last):
            host = sum(total - device for device, total in kept) * (last - first) / len(kept)
            busy.append((totals[counters.SECONDS] - earlier[counters.SECONDS], host))
    return DeviceWork(*max(busy), len(busy)) if busy else None


class Runner:
    def __init__(self, job: Job, number: int) -> None:
        self.job, self.stop = job, threading.Event()
        self._timers = timers = {phase: Timer() for phase in PHASES}
        self._records: list[dict[str, Any]] = []
        with timers["env_setup"].timing():
            if job.env_setup_fn:
                job.env_setup_fn(number, job.config)
        with timers["load"].timing():
            parameters = inspect.signature(job.load_fn).parameters.values()
            takes_id = any(p.kind is p.VAR_KEYWORD or p.name == "device_id" for p in parameters)
            self._model = job.load_fn(
                job.config["model_filename"], **{"device_id": number} if takes_id else {}
            )
        with timers["setup"].timing():
            if job.setup_fn:
                job.setup_fn(number, job.config, self._model)
        # The first inference may take the cores, or compile. The second shows what each one costs.
        sample = next(iter(self._loaders()[0]), None)
        with _without_gradients():
            for _ in range(0 if sample is None else 2):
                before = _totals()
                with timers["warmup"].timing():
                    self._infer(sample, {phase: Timer() for phase in PHASES}, [])
        self._work = None if sample is None else _work_since(before)

    def _loaders(self) -> list[Iterable[Any]]:
        """Return a data loader for each worker."""
        job, count = self.job, self.job.config["workers_per_model"]
        if job.dataset_loader_fn:
            return list(job.dataset_loader_fn(job.inputs, count))
        if job.metrics:
            return [itertools.islice(job.inputs, worker, None, count) for worker in range(count)]
        return [itertools.repeat(job.inputs) if job.duration or job.max_infers else [job.inputs]] * count

    def _infer(self, sample: Any, timers: dict[str, Timer], records: list[dict[str, Any]]) -> None:
        job, start = self.job, time.monotonic()
        arguments, target = list(_arguments(sample)), None
        if job.metrics:
            arguments = list(sample)
            target = arguments.pop(job.target_column)
        now = start
        if job.preprocess_fn:
            prepared = job.preprocess_fn(*arguments)  # A list is spread too, as in the manual's T5 tutorial.
            arguments = prepared if isinstance(prepared, list) else list(_arguments(prepared))
            now = timers["preprocess"].add(now)
        output = self._model(*arguments)
        now = timers["infer"].add(now)
        if job.postprocess_fn:
            output = job.postprocess_fn(output)
            timers["postprocess"].add(now)
        timers["e2e"].add(start)
        if job.metrics:
            records.append({name: each.process_record(output, target) for name, each in job.metrics.items()})

    def _run_worker(self, loader: Iterable[Any], deadline: float) -> dict[str, Timer]:
        timers = {phase: Timer() for phase in PHASES}
        try:
            with timers["worker"].timing(), _without_gradients():
                asked = time.monotonic()
                for sample in itertools.islice(loader, self.job.max_infers or None):
                    timers["input"].add(asked)
                    self._infer(sample, timers, self._records)
                    if (asked := time.monotonic()) >= deadline or self.stop.is_set():
                        break
        except BaseException:
            self.stop.set()
            raise
        return timers

    def run(self) -> Outcome:
        loaders, deadline = self._loaders(), time.monotonic() + (self.job.duration or float("inf"))
        with ThreadPoolExecutor(len(loaders)) as pool:
            try:
                timers = list(pool.map(lambda loader: self._run_worker(loader, deadline), loaders))
            finally:
                self.stop.set()
        return Outcome([self._timers, *timers], self._work, self._records)
