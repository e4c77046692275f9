"""One metric: its samples, and its entry in the report."""

import statistics
from collections import deque

Sample = tuple[float, float]  # When, and the value.

_SAMPLES_KEPT = 1024
_PERCENTILES = 1, 5, 10, 20, 50, 80, 90, 95, 99
_RUNTIME_PERCENTILES = 25, 50, 80, 90, 95, 99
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


class Metric:
    def __init__(self, name: str) -> None:
        self.name, self.count, self.total = name, 0, 0.0
        self.samples: deque[Sample] = deque(maxlen=_SAMPLES_KEPT)

    def add(self, when: float, value: float) -> None:
        self.count += 1
        self.total += value
        self.samples.append((when, value))

    def _shown(self, value: float) -> str:
        if self.name.endswith("Time") or self.name.startswith("Xrt"):
            return time_text(value)
        return bytes_text(value) if self.name.endswith("Data") else f"{value:.2f}"

    def text(self) -> str:
        """The runtime's metrics, `Xrt*`, have a layout of their own."""
        values = sorted(value for _, value in self.samples)
        span, is_runtimes = self.samples[-1][0] - self.samples[0][0], self.name.startswith("Xrt")
        rows = {"TotalSamples": str(self.count), "Accumulator": self._shown(self.total)}
        if is_runtimes:
            rows["Mean"] = self._shown(statistics.fmean(values))
            rows["StdDev"] = self._shown(statistics.pstdev(values))
        elif span > 0:
            rows["ValueRate"] = f"{self._shown(sum(values) / span)} / second"
        if span > 0:
            rows["Rate"] = f"{len(values) / span:g} / second"
        rows["Percentiles"] = "; ".join(
            f"{percent}%={self._shown(values[len(values) * percent // 100])}"
            for percent in (_RUNTIME_PERCENTILES if is_runtimes else _PERCENTILES)
        )
        return f"Metric: {self.name}\n" + "".join(f"  {label}: {text}\n" for label, text in rows.items())
