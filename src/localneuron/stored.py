"""Check what a stored file claims. JSON admits NaN, and integers that no float or 64-bit field can hold."""

from typing import Any

from localneuron.errors import Source

# What reading a table of the wrong shape raises. Each reader turns these into its own error.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)

_LIMIT = 2**63


def amount(value: Any, limit: float = _LIMIT) -> Any:
    """A number of 0 or more, whole or not."""
    if not 0 <= value < limit:
        raise ValueError(f"{value!r:.40} is out of range")
    return value


def count(value: Any, limit: float = _LIMIT) -> int:
    if type(value) is not int:
        raise ValueError(f"{value!r:.40} is not a whole number")
    return amount(value, limit)


def source(row: Any) -> Source | None:
    if row is None:
        return None
    file, line, module, operator = row
    return Source(str(file), count(line), str(module), str(operator))
