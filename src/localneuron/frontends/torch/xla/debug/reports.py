"""`metrics_compare_utils` and `metrics_saver`: read metrics reports as numbers, and append them to a file."""

import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NoReturn

from localneuron import differences, settings
from localneuron.frontends.torch.xla import metrics, world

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
    """The value of a text such as `01s020ms` or `1.50KB`, and the suffix that names its unit."""
    parts = re.findall(r"([\d.]+)([A-Za-z]+)", text)
    for unit, factors in _UNITS.items():
        if parts and all(name in factors for _, name in parts):
            return sum(float(count) * factors[name] for count, name in parts), f"_{unit}"
    return float(text), ""


def parse_metrics_report(report: str, dehumanize: bool = True) -> dict[str, Any]:
    """Keys are such as `CompileTime__Accumulator_sec`. Without `dehumanize`, values come with their text."""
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
    """For each key, its value in each report, or None where a report lacks it."""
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
    text = f"[MetricsData; step={next(_saves)}]\n{metrics.metrics_report()}\n"
    if metrics_file in ("STDOUT", "STDERR"):
        print(text, file=getattr(sys, metrics_file.lower()))
    else:
        with open(metrics_file, "a") as file:
            file.write(text)
