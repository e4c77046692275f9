"""The configuration file: which groups to report, for which processes, and how often."""

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from localneuron.cli.neuron_monitor.groups import OF_PROCESS, OF_SYSTEM
from localneuron.errors import InputError
from localneuron.files import parse_object, read_text

DEFAULT_SECONDS = 5.0
_SHORTEST, _LONGEST = 0.01, 86_400
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_AMOUNT = rf"(\d{{1,12}}(?:\.\d*)?|\.\d+) *({'|'.join(unit for unit in _UNITS if unit)}|$) *"


class Metric(NamedTuple):
    group: str
    seconds: float
    tags: re.Pattern[str] | None = None  # None for a group of the system's.


class _ConfigError(Exception):
    pass


def default() -> list[Metric]:
    of_processes = [Metric(group, DEFAULT_SECONDS, re.compile("")) for group in OF_PROCESS]
    return of_processes + [Metric(group, DEFAULT_SECONDS) for group in OF_SYSTEM]


def read(path: str) -> list[Metric]:
    subject = f"Invalid configuration file: {path}"
    table = parse_object(read_text(path, "configuration file"), subject)
    try:
        metrics = list(_metrics(table))
    except _ConfigError as error:
        raise InputError(subject, cause=str(error)) from None
    if not metrics:
        raise InputError(subject, cause="it enables no metric group", fix="List one under system_metrics.")
    return metrics


def _metrics(table: dict[str, Any]) -> Iterator[Metric]:
    _check_keys(table, "the file", ("period", "neuron_runtimes", "system_metrics"))
    seconds = _period(table, "", DEFAULT_SECONDS)
    for place, runtime in _entries(table, "", "neuron_runtimes", ("tag_filter", "period", "metrics")):
        tags, inherited = _pattern(runtime.get("tag_filter"), place), _period(runtime, place, seconds)
        for inner, entry in _entries(runtime, place, "metrics", ("type", "period")):
            if entry.get("type") == "vcpu_usage":  # As the manual's list of groups calls it.
                entry["type"] = "neuron_runtime_vcpu_usage"
            yield Metric(_group(entry, inner, OF_PROCESS), _period(entry, inner, inherited), tags)
    for place, entry in _entries(table, "", "system_metrics", ("type", "period")):
        yield Metric(_group(entry, place, OF_SYSTEM), _period(entry, place, seconds))


def _check_keys(entry: Any, place: str, keys: Collection[str]) -> None:
    if not isinstance(entry, dict):
        raise _ConfigError(f"{place} is not an object")
    for key in entry:
        if key not in keys:
            raise _ConfigError(f"{place} has {key!r:.80}, which is none of {', '.join(keys)}")


def _entries(table: dict[str, Any], place: str, key: str, keys: Collection[str]) -> Iterator[tuple[str, Any]]:
    entries = [] if table.get(key) is None else table[key]
    if not isinstance(entries, list):
        raise _ConfigError(f"{place}{key} is not a list")
    for index, entry in enumerate(entries):
        _check_keys(entry, f"{place}{key}[{index}]", keys)
        yield f"{place}{key}[{index}].", entry


def _group(entry: dict[str, Any], place: str, groups: Collection[str]) -> str:
    if not isinstance(name := entry.get("type"), str) or name not in groups:
        raise _ConfigError(f"{place}type is {name!r:.80}, which is none of {', '.join(groups)}")
    return name


def _pattern(text: Any, place: str) -> re.Pattern[str]:
    try:
        return re.compile("" if text is None else text)
    except (re.error, TypeError, OverflowError, RecursionError) as error:
        raise _ConfigError(f"{place}tag_filter, {text!r:.80}, is no regular expression: {error}") from None


def _period(entry: dict[str, Any], place: str, inherited: float) -> float:
    if entry.get("period") is None:
        return inherited
    text = str(entry["period"]).strip().lower()
    if len(text) > 40 or not re.fullmatch(f"(?:{_AMOUNT})+", text):
        raise _ConfigError(
            f"{place}period is {entry['period']!r:.80}, which is no time such as 1s, 500ms or 1m30s"
        )
    seconds = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, text))
    if not _SHORTEST <= seconds <= _LONGEST:
        raise _ConfigError(f"{place}period is {text}, and must be from 10ms to 24h")
    return seconds
