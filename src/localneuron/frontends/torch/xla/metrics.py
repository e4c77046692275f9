"""`torch_xla.debug.metrics`: collect metrics from events, and print, save and parse reports."""

import itertools
import re
import statistics
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from localneuron import differences, events, settings
from localneuron.frontends import jit
from localneuron.frontends.torch.lazy import eager, live, stats, step
from localneuron.frontends.torch.lazy.stats import Metric
from localneuron.frontends.torch.xla import world
from localneuron.simulations import current_events, current_simulation

_PERCENTILES = 1, 5, 10, 20, 50, 80, 90, 95, 99
_RUNTIME_PERCENTILES = 25, 50, 80, 90, 95, 99
_DURATIONS = "Time", "LazyTracing", "TensorToData", "XlaData", "LockWait"  # The ends of their names.
_TIME_UNITS = ("d", 86_400 * 10**9), ("h", 3_600 * 10**9), ("m", 60 * 10**9), ("s", 10**9), ("ms", 10**6)


def time_text(nanoseconds: float) -> str:
    """Format a duration as torch-xla does, such as `09s969ms486.408us`."""
    text, rest = "", round(nanoseconds)
    for unit, size in _TIME_UNITS:
        count, rest = divmod(rest, size)
        if count or text:
            text += f"{count:0{3 if unit == 'ms' else 2}}{unit}"
    return f"{text}{rest / 1000:07.3f}us"


def bytes_text(nbytes: float) -> str:
    units = "B", "KB", "MB", "GB", "TB", "PB"
    power = sum(nbytes >= 1024**exponent for exponent in range(1, len(units)))
    return f"{nbytes / 1024**power:.2f}{units[power]}"


def counter_text(name: str, value: int) -> str:
    return f"Counter: {name}\n  Value: {value}\n"


def _shown(name: str, value: float) -> str:
    if name.endswith(_DURATIONS) or name.startswith("Xrt"):
        return time_text(value)
    return bytes_text(value) if name.endswith("Data") else f"{value:.2f}"


def metric_text(name: str, metric: Metric) -> str:
    """Format one metric of the report. The runtime's metrics, `Xrt*`, have a different layout."""
    samples, is_runtime_metric = tuple(metric.samples), name.startswith("Xrt")
    values, span = sorted(value for _, value in samples), samples[-1][0] - samples[0][0]
    rows = {"TotalSamples": str(metric.count), "Accumulator": _shown(name, metric.total)}
    if is_runtime_metric:
        rows["Mean"] = _shown(name, statistics.fmean(values))
        rows["StdDev"] = _shown(name, statistics.pstdev(values))
    elif span > 0:
        rows["ValueRate"] = f"{_shown(name, sum(values) / span)} / second"
    if span > 0:
        rows["Rate"] = f"{len(values) / span:g} / second"
    rows["Percentiles"] = "; ".join(
        f"{percent}%={_shown(name, values[len(values) * percent // 100])}"
        for percent in (_RUNTIME_PERCENTILES if is_runtime_metric else _PERCENTILES)
    )
    return f"Metric: {name}\n" + "".join(f"  {label}: {text}\n" for label, text in rows.items())


differences.Harmless(
    "Metrics are in host time, under their present and their older names. A view has no counter, and "
    "`CreateXlaTensor` counts storages.",
    "real library",
)

_NANOSECONDS = 1e9
_SHORT_METRICS = "CompileTime", "ExecuteTime", "TransferToDeviceTime", "TransferFromDeviceTime"
_SHORT_COUNTERS = "CachedCompile", "MarkStep"

_metrics, _counters = stats.metrics, stats.counters
_lock = threading.RLock()


def _times(stage: str, seconds: float) -> dict[str, float]:
    """Map the names of a stage's timers to a duration. Eager mode uses other names."""
    names = [f"EagerOp{stage}Time"] * step.mode.is_eager + [f"{stage}Time"] * (not eager.is_torch_xla_mode())
    return dict.fromkeys([*names, f"Xrt{stage}"], seconds * _NANOSECONDS)


def _samples(event: events.Event) -> dict[str, float]:
    """Return an event's samples, under torch-xla's current names and the older ones in the manual."""
    match event:
        case events.Compile():
            aliases = (
                len(found.program.aliases)
                if (found := current_simulation().cache(jit.GraphCache).find(event.name))
                else 0
            )
            return _times("Compile", event.host_seconds) | {"InputOutputAliasCount": aliases}
        case events.Execute():
            return _times("Execute", event.host_seconds) | {
                "PredictedExecuteTime": event.predicted_seconds * _NANOSECONDS,
                "TensorsGraphSize": event.operators,
            }
        case events.Collective():
            return {"CollectiveTime": event.host_seconds * _NANOSECONDS, "CollectiveData": event.nbytes}
        case events.Transfer(to_device=True):
            names = ["TransferToDeviceTime", "TransferToServerTime", "TensorToData", "LazyTracing"]
            return dict.fromkeys(names, event.host_seconds * _NANOSECONDS) | {"OutboundData": event.nbytes}
        case events.Transfer():
            names = ["TransferFromDeviceTime", "TransferFromServerTime", "XrtReadLiteral"]
            return dict.fromkeys(names, event.host_seconds * _NANOSECONDS) | {"InboundData": event.nbytes}
    return {}


def _counted(event: events.Event) -> list[str]:
    match event:
        case events.Fallback():
            return [event.operator]
        case events.Compile():
            return ["UncachedCompile", "CreateCompileHandles"]
        case events.Reuse():
            return ["CachedCompile"]
        case events.Execute():
            return ["ExecuteComputation"]
        case events.Step():
            return ["MarkStep"]
        case events.Transfer(to_device=True):
            return ["xla::_copy_from", "CreateDataHandles", *["DeviceDataCacheMiss"] * (not event.shape)]
        case events.Transfer():
            return ["xla::_copy_from"]
    return []


def _record(event: events.Event) -> None:
    with _lock:
        _counters.update(_counted(event))
        for name, value in _samples(event).items():
            _metrics[name].add(float(value))


current_events().subscribe(_record)


def increment_counter(name: str, increment: int) -> None:
    _counters[name] += increment


def _lock_after_step() -> AbstractContextManager[bool]:
    """Wait until the running step has added its samples, and return the lock."""
    current_simulation().background.wait()
    return _lock


def _all_counters() -> Counter[str]:
    with _lock:
        counters = _counters.copy()
    counters += Counter(CreateXlaTensor=stats.storages.created, DestroyXlaTensor=stats.storages.destroyed)
    for qualified, count in list(live.operator_counts.items()):
        name = qualified.partition("::")[2]
        counters[f"xla::{name if name.endswith('__') else name.removesuffix('_')}"] += count
    return counters


def counter_names() -> list[str]:
    return sorted(_all_counters())


def counter_value(name: str) -> int | None:
    return _all_counters().get(name)


def executed_fallback_ops() -> list[str]:
    return [name for name in counter_names() if "::" in name and not name.startswith("xla::")]


def metric_names() -> list[str]:
    with _lock_after_step():
        return sorted(_metrics)


def metric_data(name: str) -> tuple[int, float, tuple[stats.Sample, ...]] | None:
    """Return the count, the sum, and the latest (time, value) pairs. Durations are in nanoseconds."""
    with _lock_after_step():
        metric = _metrics.get(name)
        return (metric.count, metric.total, tuple(metric.samples)) if metric else None


def clear_counters() -> None:
    with _lock:
        _counters.clear()
        stats.storages.created = stats.storages.destroyed = 0
        live.operator_counts.clear()


def clear_metrics() -> None:
    with _lock_after_step():
        _metrics.clear()


def clear_all() -> None:
    clear_counters()
    clear_metrics()


def _report(metrics: Iterable[str], counters: Iterable[str], last: Iterable[str] = ()) -> str:
    def metrics_text(names: Iterable[str]) -> str:
        with _lock_after_step():
            return "".join(metric_text(name, _metrics[name]) for name in names if name in _metrics)

    values = _all_counters()
    counted = "".join(counter_text(name, values[name]) for name in counters if name in values)
    return metrics_text(metrics) + counted + metrics_text(last)


def metrics_report() -> str:
    names = metric_names()
    last = [name for name in names if name.startswith("Xrt")]
    return _report([name for name in names if name not in last], counter_names(), last)


def short_metrics_report(
    counter_names: Iterable[str] | None = None, metric_names: Iterable[str] | None = None
) -> str:
    """Report the main metrics or the named ones, and always the operators that fell back to the CPU."""
    counters = dict.fromkeys([*(counter_names or _SHORT_COUNTERS), *executed_fallback_ops()])
    return _report(metric_names or _SHORT_METRICS, counters)


_UNITS = {
    "sec": {"d": 86_400, "h": 3_600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6},
    "mb": {"PB": 1e9, "TB": 1e6, "GB": 1e3, "MB": 1, "KB": 1e-3, "B": 1e-6},
}
_COMPARING = differences.Refusal(
    "`metrics_compare_utils.compare_metrics` always fails, as it does in torch-xla 2.7.",
    "real library",
    fix="Compare the results of parse_metrics_report yourself.",
)
_saves = itertools.count()


def _number(text: str) -> tuple[float, str]:
    """Parse a text such as `01s020ms` or `1.50KB` into its value and the suffix for its unit."""
    parts = re.findall(r"([\d.]+)([A-Za-z]+)", text)
    for unit, factors in _UNITS.items():
        if parts and all(name in factors for _, name in parts):
            return sum(float(count) * factors[name] for count, name in parts), f"_{unit}"
    return float(text), ""


def parse_metrics_report(report: str, dehumanize: bool = True) -> dict[str, Any]:
    """Parse a report into keys such as `CompileTime__Accumulator_sec`.

    Without `dehumanize`, each value is paired with its text.
    """
    points: dict[str, Any] = {}
    for name, rows in re.findall(r"(?s)Metric: (\S+)(.*?Percentiles: [^\n]*)", report):
        fields = re.findall(r"(TotalSamples|Accumulator): (\S+)", rows)
        for percent, text in re.findall(r"(\d+)%=([^\s;]+)", rows):
            # The runtime's metrics have a 25th percentile, which torch-xla files as the 20th.
            fields.append((f"Percentile_{percent.replace('25', '20')}", text))
        for label, text in fields:
            value, unit = _number(text)
            points[f"{name}__{label}{unit}"] = value if dehumanize else (value, text)
    counters = re.findall(r"Counter: (\S+)\s+Value: (\d+)", report)
    return points | {f"{name}__Value": int(value) for name, value in counters}


def get_data_points_from_metrics_reports(metrics_reports: Sequence[str]) -> dict[str, list[Any]]:
    """Map each key to its value in each report, with None where a report lacks it."""
    points: dict[str, list[Any]] = defaultdict(lambda: [None] * len(metrics_reports))
    for index, report in enumerate(metrics_reports):
        for key, value in parse_metrics_report(report).items():
            points[key][index] = value
    return points


def compare_metrics(data_points: Any, metrics_report: str, config: Any = None) -> NoReturn:
    cause = "torch-xla 2.7's compare_metrics calls a function that it does not have"
    raise _COMPARING.error("name '_parse_metrics_report' is not defined", cause=cause)


def save_metrics(metrics_file: str | None = None) -> None:
    """Append the report to a file, to `STDOUT` or to `STDERR`. The default is `XLA_METRICS_FILE`."""
    if metrics_file is None and (metrics_file := settings.METRICS_FILE.get()) and world.world_size() > 1:
        metrics_file += f".{world.local_ordinal()}"
    if metrics_file is None:
        return
    text = f"[MetricsData; step={next(_saves)}]\n{metrics_report()}\n"
    if metrics_file in ("STDOUT", "STDERR"):
        print(text, file=getattr(sys, metrics_file.lower()))
    else:
        with open(metrics_file, "a") as file:
            file.write(text)
