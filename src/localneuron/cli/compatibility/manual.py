"""The names that the manual gives, each with what it does here. `scripts/survey.py` writes the table."""

import csv
from collections import defaultdict
from pathlib import Path

TABLE = Path(__file__).with_name("manual.csv")
BUILT, NO_EFFECT, NOT_BUILT, MISSING = "built", "no effect", "not built", "missing"


def names() -> list[list[str]]:
    """Return the kind, name and status of each of the manual's names."""
    with TABLE.open() as file:
        return list(csv.reader(file))


def summary() -> list[list[str]]:
    """Count the built and ineffective names of each package and command, and list the unbuilt ones."""
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    for kind, name, status in names():
        words = name.split(" " if kind == "command" else ".")
        root = ".".join(words[: 2 if words[1:2] == ["neuron"] else 1])
        parts["Variables" if kind == "variable" else f"`{root}`"][name.removeprefix(root + ".")] = status
    return [
        [
            part,
            str(len(found)),
            *(str(list(found.values()).count(status)) for status in (BUILT, NO_EFFECT)),
            ", ".join(f"`{name}`" for name, status in found.items() if status == NOT_BUILT),
        ]
        for part, found in parts.items()
    ]
