"""One finding of a check."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from localneuron.errors import Source, code_at

ERROR, WARNING, NOTE = SEVERITIES = "error", "warning", "note"


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: str  # An error means that the device would refuse the job.
    title: str
    cause: str
    fix: str
    source: dict[str, Any] | None
    count: int = 1


def located(source: Sequence[Any] | None) -> dict[str, Any] | None:
    if not source or not (place := Source(*source)).file:
        return None
    return {"file": place.file, "line": place.line, "module": place.module, "code": code_at(place)}
