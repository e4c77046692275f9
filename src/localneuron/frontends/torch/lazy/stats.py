"""The counters and timings behind `torch_xla.debug.metrics`, under torch-xla's names."""

import time
from collections import Counter, defaultdict, deque

Sample = tuple[float, float]  # When, and the value.

_SAMPLES_KEPT = 1024


class Metric:
    __slots__ = ("count", "samples", "total")

    def __init__(self) -> None:
        self.count, self.total = 0, 0.0
        self.samples: deque[Sample] = deque(maxlen=_SAMPLES_KEPT)

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        self.samples.append((time.time(), value))


class Storages:
    """Counts of the program's device storages. They change too often to be kept by name."""

    __slots__ = ("created", "destroyed")

    def __init__(self) -> None:
        self.created = self.destroyed = 0


storages = Storages()
counters: Counter[str] = Counter()
metrics: defaultdict[str, Metric] = defaultdict(Metric)

now = time.perf_counter_ns


def lap(name: str, started: int) -> int:
    """Add the nanoseconds since `started` to a metric, and return the current time."""
    metrics[name].add(float((ended := now()) - started))
    return ended
