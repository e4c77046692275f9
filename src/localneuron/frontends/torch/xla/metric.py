"""The entries of the metrics report."""

import statistics

from localneuron.frontends.torch.lazy.tally import Metric

_PERCENTILES = 1, 5, 10, 20, 50, 80, 90, 95, 99
_RUNTIME_PERCENTILES = 25, 50, 80, 90, 95, 99
_DURATIONS = "Time", "LazyTracing", "TensorToData", "XlaData", "LockWait"  # The ends of their names.
_TIME_UNITS = ("d", 86_400 * 10**9), ("h", 3_600 * 10**9), ("m", 60 * 10**9), ("s", 10**9), ("ms", 10**6)


def time_text(nanoseconds: float) -> str:
    """Such as `09s969ms486.408us`."""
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
    """The runtime's metrics, `Xrt*`, have a layout of their own."""
    samples, is_runtimes = tuple(metric.samples), name.startswith("Xrt")
    values, span = sorted(value for _, value in samples), samples[-1][0] - samples[0][0]
    rows = {"TotalSamples": str(metric.count), "Accumulator": _shown(name, metric.total)}
    if is_runtimes:
        rows["Mean"] = _shown(name, statistics.fmean(values))
        rows["StdDev"] = _shown(name, statistics.pstdev(values))
    elif span > 0:
        rows["ValueRate"] = f"{_shown(name, sum(values) / span)} / second"
    if span > 0:
        rows["Rate"] = f"{len(values) / span:g} / second"
    rows["Percentiles"] = "; ".join(
        f"{percent}%={_shown(name, values[len(values) * percent // 100])}"
        for percent in (_RUNTIME_PERCENTILES if is_runtimes else _PERCENTILES)
    )
    return f"Metric: {name}\n" + "".join(f"  {label}: {text}\n" for label, text in rows.items())
