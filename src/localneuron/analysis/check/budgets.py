"""Budgets: the limits that a user sets on a run, such as `--max-graphs`."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from localneuron.analysis.units import in_bytes, parse_bytes, percent, rounded

DRIFT_LIMIT = 0.05  # Models that bf16 suits stay well under this.


def _count(value: Any) -> int:
    if not str(value).isdecimal():
        raise ValueError(f"{value!r} is not a whole number of 0 or more")
    return int(value)


def _fraction(value: Any) -> float:
    text = str(value).strip()
    try:
        fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        fraction = math.nan
    if not 0 <= fraction < math.inf:
        raise ValueError(f"{value!r} is no relative error such as 0.02 or 2%")
    if fraction >= 1 and not text.endswith("%"):
        raise ValueError(
            f"{text} is ambiguous: write {text}% or {fraction / 100:g}, or else {fraction * 100:g}%"
        )
    return fraction


def _milliseconds(value: Any) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(us|ms|s|)", str(value).strip().lower())
    if not match:
        raise ValueError(f"{value!r} is no time such as 20ms or 1.5s")
    if not match[2]:
        raise ValueError(f"{match[1]} is ambiguous: write {match[1]}ms or {match[1]}s")
    return float(match[1]) * {"us": 1e-3, "ms": 1, "s": 1e3}[match[2]]


class Budget(NamedTuple):
    total: str  # The key in a report's `totals`.
    parse: Callable[[Any], float]
    show: Callable[[Any], str]
    metavar: str
    help: str


BUDGETS = {
    "max_graphs": Budget("graphs", _count, str, "N", "distinct graphs in one process"),
    "max_hbm": Budget(
        "hbm_bytes", parse_bytes, in_bytes, "SIZE", "predicted memory of one core, as in 12GiB"
    ),
    "max_drift": Budget(
        "drift", _fraction, percent, "ERROR", "relative error against fp32, as in 2% or 0.02"
    ),
    "max_latency": Budget(
        "latency_ms",
        _milliseconds,
        lambda ms: f"{rounded(ms)} ms",
        "TIME",
        "predicted time of a step or of the slowest request, as in 20ms",
    ),
    "max_fallbacks": Budget("fallbacks", _count, str, "N", "operators run on the CPU by one process"),
}


def option_of(name: str) -> str:
    return name.replace("_", "-")


def drift_limit(limits: Mapping[str, float]) -> float:
    """Return the relative error above which the study looks for the responsible layer and a fix."""
    return min(limits.get("max_drift", math.inf), DRIFT_LIMIT)


def _is_measured(name: str, limit: float, totals: Mapping[str, Any]) -> bool:
    if name == "max_drift":
        return totals["graphs_measured"] > 0
    if name == "max_latency":
        return totals["latency_ms"] is not None
    # A budget of no graphs asks that nothing runs.
    return bool(totals["graphs"] or totals[BUDGETS[name].total]) or (name, limit) == ("max_graphs", 0)


def judge(limits: Mapping[str, float], totals: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Compare each limit with its total. `is_met` is None for a budget that had nothing to measure."""
    rows = []
    for name, limit in limits.items():
        row = {"name": name, "limit": limit, "value": None, "is_met": None}
        if _is_measured(name, limit, totals):
            value = totals[BUDGETS[name].total]
            row |= {"value": value, "is_met": value is not None and value <= limit}
        rows.append(row)
    return rows


def describe(row: Mapping[str, Any]) -> str:
    option, show = option_of(row["name"]), BUDGETS[row["name"]].show
    if row["is_met"] is None:
        return f"{option}: the budget of {show(row['limit'])} had nothing to measure"
    verdict = "within" if row["is_met"] else "over"
    return f"{option}: {show(row['value'])} is {verdict} the budget of {show(row['limit'])}"
