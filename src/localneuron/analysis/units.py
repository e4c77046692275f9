"""Format and parse sizes, percentages and tables."""

import math
import re
from collections.abc import Sequence

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?)b?|b?)", re.IGNORECASE)


def rounded(value: float | None) -> str:
    """Format a number to three significant digits, with no exponent."""
    if value is None:
        return "-"
    if not value or not math.isfinite(value):
        return f"{value:g}"
    digits = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, digits):,.{max(digits, 0)}f}"


def hourly(usd_per_hour: float | None) -> str:
    """Format an hourly price, with one digit more than a prediction gets."""
    return (
        "-"
        if usd_per_hour is None
        else f"{usd_per_hour:.4g}"
        if usd_per_hour < 1e3
        else f"{usd_per_hour:,.0f}"
    )


def in_bytes(nbytes: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 2**power:
            return f"{rounded(nbytes / 2**power)} {unit}"
    return f"{nbytes:.0f} B"


def with_range(value: float, bounds: Sequence[float]) -> str:
    return f"{rounded(value)} ({rounded(bounds[0])} to {rounded(bounds[1])})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def parse_bytes(size: str | float) -> int:
    """Parse a size. `12GiB` and `12G` are binary, `12GB` is decimal, and a bare number is bytes."""
    if isinstance(size, int | float) and 0 <= size < math.inf:
        return int(size)
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise ValueError(f"{size!r} is no size such as 12GiB or 500MB")
    base = 1000 if match[0].lower().endswith("b") and not match[3] else 1024
    return int(float(match[1]) * base ** " kmgt".index((match[2] or " ").lower()))


def columns(rows: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """Align rows into the lines of a table, whose first `left` columns are flush left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = (
        [f"{cell:{'<' if i < left else '>'}{widths[i]}}" for i, cell in enumerate(row)] for row in rows
    )
    return ["  ".join(row).rstrip() for row in aligned]


def percent(fraction: float | None) -> str:
    """Format a fraction as a percentage. None stands for an overflow."""
    if fraction is None:
        return "infinite"
    return "under 0.001%" if 0 < fraction < 1e-5 else f"{rounded(fraction * 100)}%"
