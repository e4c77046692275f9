"""Put a fix that a numerics study confirmed into words."""

from collections.abc import Mapping
from typing import Any


def advice(fix: Mapping[str, Any]) -> str:
    """A sentence without its full stop."""
    steps = [f"compute in {fix['change']}"] * bool(fix["change"])
    steps += [f"compile with {fix['flags']}"] * bool(fix["flags"])
    text = " and ".join(steps)
    return f"{text[0].upper()}{text[1:]}"
