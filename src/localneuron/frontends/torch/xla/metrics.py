"""`met`: what the process has compiled, executed and transferred, read from the device's events."""

import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager

from localneuron import differences, events
from localneuron.frontends import jit
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy import eager, live, step, tally
from localneuron.frontends.torch.xla.metric import counter_text, metric_text
from localneuron.simulations import current_events, current_simulation

differences.Harmless(
    "Metrics are in host time, under their present and their older names. A view has no counter, and "
    "`CreateXlaTensor` counts storages.",
    "real library",
)

_NANOSECONDS = 1e9
_SHORT_METRICS = "CompileTime", "ExecuteTime", "TransferToDeviceTime", "TransferFromDeviceTime"
_SHORT_COUNTERS = "CachedCompile", "MarkStep"

_metrics, _counters = tally.metrics, tally.counters
_lock = threading.RLock()


def _times(stage: str, seconds: float) -> dict[str, float]:
    """Eager mode has metrics of its own."""
    names = [f"EagerOp{stage}Time"] * step.mode.is_eager + [f"{stage}Time"] * (not eager.is_torch_xlas())
    return dict.fromkeys([*names, f"Xrt{stage}"], seconds * _NANOSECONDS)


def _samples(event: events.Event) -> dict[str, float]:
    """Under torch-xla's present names, and under the older ones that the Neuron manual shows."""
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


def _settled() -> AbstractContextManager[bool]:
    """The lock, once every step that was marked has its samples."""
    current_simulation().background.wait()
    return _lock


def _all_counters() -> Counter[str]:
    with _lock:
        counters = _counters.copy()
    for op, count in list(live.operator_counts.items()):
        name = private.schema(op).name.partition("::")[2]
        counters[f"xla::{name if name.endswith('__') else name.removesuffix('_')}"] += count
    return counters


def counter_names() -> list[str]:
    return sorted(_all_counters())


def counter_value(name: str) -> int | None:
    return _all_counters().get(name)


def executed_fallback_ops() -> list[str]:
    return [name for name in counter_names() if "::" in name and not name.startswith("xla::")]


def metric_names() -> list[str]:
    with _settled():
        return sorted(_metrics)


def metric_data(name: str) -> tuple[int, float, tuple[tally.Sample, ...]] | None:
    """The count, the sum, and the latest (time, value) pairs. Durations are in nanoseconds."""
    with _settled():
        metric = _metrics.get(name)
        return (metric.count, metric.total, tuple(metric.samples)) if metric else None


def clear_counters() -> None:
    with _lock:
        _counters.clear()
        live.operator_counts.clear()


def clear_metrics() -> None:
    with _settled():
        _metrics.clear()


def clear_all() -> None:
    clear_counters()
    clear_metrics()


def _report(metrics: Iterable[str], counters: Iterable[str], last: Iterable[str] = ()) -> str:
    def metrics_text(names: Iterable[str]) -> str:
        with _settled():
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
    """The main figures, or those named, and always the operators that ran on the CPU."""
    counters = dict.fromkeys([*(counter_names or _SHORT_COUNTERS), *executed_fallback_ops()])
    return _report(metric_names or _SHORT_METRICS, counters)
