"""The limits that a user sets on a run."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from localneuron.report.units import in_bytes, parse_bytes, percent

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
    return fraction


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
    "max_drift": Budget("drift", _fraction, percent, "ERROR", "relative error against fp32, as in 0.02"),
    "max_fallbacks": Budget("fallbacks", _count, str, "N", "operators run on the CPU by one process"),
}


def option_of(name: str) -> str:
    return name.replace("_", "-")


def drift_limit(limits: Mapping[str, float]) -> float:
    """The error above which a culprit and a cure are looked for."""
    return min(limits.get("max_drift", math.inf), DRIFT_LIMIT)


def judge(limits: Mapping[str, float], totals: Mapping[str, Any]) -> list[dict[str, Any]]:
    rows = []
    for name, limit in limits.items():
        value = totals[BUDGETS[name].total]
        rows.append(
            {"name": name, "limit": limit, "value": value, "is_met": value is not None and value <= limit}
        )
    return rows


def describe(row: Mapping[str, Any]) -> str:
    show, verdict = BUDGETS[row["name"]].show, "within" if row["is_met"] else "over"
    return f"{option_of(row['name'])}: {show(row['value'])} is {verdict} the budget of {show(row['limit'])}"
