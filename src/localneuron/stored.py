"""Validate the values of a stored JSON file, which may hold NaN or integers that overflow 64 bits."""

from typing import Any

from localneuron.errors import Source

# What reading a table of the wrong shape raises. Each reader turns these into its own error.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)

_LIMIT = 2**63


def amount(value: Any, limit: float = _LIMIT) -> Any:
    """Return the value if it is a number from 0 up to `limit`, and else raise ValueError."""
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
