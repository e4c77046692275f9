"""`torch_neuronx.metrics`: the counters of the compilation cache, for eager operators and compiled graphs."""

import time
from collections import Counter, deque
from typing import Any

from localneuron import differences, events
from localneuron.frontends.torch.native import runtime
from localneuron.settings import native_torch as settings
from localneuron.simulations import current_events

differences.NotBuilt(
    "The metrics of the native `torch_neuronx`, other than the compilation cache's counters and "
    "`CompilationTime`",
    "Nothing here measures them. They are not listed, and their values are None.",
)

_COMPILES, _MEMORY_HITS, _DISK_HITS = _COUNTERS = tuple(
    f"CompilationCache.{name}" for name in ("TotalCompilations", "InMemoryHits", "PersistentHits")
)
_TIME = "CompilationTime"
_MOST_SAMPLES = 1024


class _Metrics:
    def __init__(self, bus: events.EventBus) -> None:
        self.is_enabled, self.counters = settings.METRICS_ENABLED.get(), Counter[str]()
        self.samples: deque[dict[str, int]] = deque(maxlen=_MOST_SAMPLES)
        self.nanoseconds = self.sampled = 0
        self._was_on_disk = False
        self._launches = runtime.current().executions()
        bus.subscribe(self._on_event, events.Compile, events.Reuse, events.CacheLookup)

    def _on_event(self, event: Any) -> None:
        was_on_disk, self._was_on_disk = (
            self._was_on_disk,
            isinstance(event, events.CacheLookup) and event.is_hit,
        )
        if self.is_enabled and isinstance(event, events.Reuse):
            self.counters[_MEMORY_HITS] += 1
        elif self.is_enabled and isinstance(event, events.Compile):
            self.counters[_DISK_HITS if was_on_disk else _COMPILES] += 1
            self.counters[_MEMORY_HITS] -= "::" in event.name  # That launch of an operator is no hit.
            if not was_on_disk:
                self.samples.append(
                    {"timestamp_ns": time.monotonic_ns(), "value": int(event.host_seconds * 1e9)}
                )
                self.nanoseconds, self.sampled = (
                    self.nanoseconds + self.samples[-1]["value"],
                    self.sampled + 1,
                )

    def catch_up(self) -> "_Metrics":
        before, self._launches = self._launches, runtime.current().executions()
        self.counters[_MEMORY_HITS] += max(self._launches - before, 0) * self.is_enabled
        return self


def _metrics() -> _Metrics:
    return current_events().observer(_Metrics).catch_up()


def start() -> None:
    if settings.METRICS_ENABLED.get():
        _metrics()


def is_enabled() -> bool:
    return _metrics().is_enabled


def set_enabled(enabled: bool) -> None:
    _metrics().is_enabled = bool(enabled)


def get_counter_names() -> list[str]:
    return list(_COUNTERS)


def get_counter_value(name: str) -> int | None:
    return _metrics().counters[name] if name in _COUNTERS else None


def get_metric_names() -> list[str]:
    return [_TIME]


def get_metric_data(name: str) -> dict[str, Any] | None:
    """Return the samples of a metric. Times are this host's, in nanoseconds."""
    if name != _TIME:
        return None
    found = _metrics()
    totals = {"accumulator": found.nanoseconds, "total_samples": found.sampled}
    return totals | {"repr": f"{found.nanoseconds / 1e6:.3f}ms", "samples": list(found.samples)}


def get_metrics_dict(prefix: str | None = None) -> dict[str, Any]:
    data = get_metric_data(_TIME) or {}
    timed = {key: data[key] for key in ("accumulator", "total_samples")} | {"formatted": data["repr"]}
    everything = {name: get_counter_value(name) for name in _COUNTERS} | {_TIME: timed}
    return {name: value for name, value in everything.items() if (prefix or "") in name}


def report_filtered(counter_names: list[str] | None = None, metric_names: list[str] | None = None) -> str:
    lines = [
        f"Metric: {name}\n  TotalSamples: {data['total_samples']}\n  Accumulator: {data['repr']}\n"
        for name in metric_names or ()
        if (data := get_metric_data(name)) and data["total_samples"]
    ]
    values = {name: get_counter_value(name) for name in counter_names or ()}
    return "".join(
        lines + [f"Counter: {name}\n  Value: {value}\n" for name, value in values.items() if value]
    )


def report() -> str:
    return report_filtered(get_counter_names(), get_metric_names())


def clear_counters() -> None:
    _metrics().counters.clear()


def clear_metrics() -> None:
    found = _metrics()
    found.samples.clear()
    found.nanoseconds = found.sampled = 0


def clear_all() -> None:
    clear_counters()
    clear_metrics()
