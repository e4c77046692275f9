"""One finding of a check."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from localneuron.errors import Source, code_at

ERROR, WARNING, NOTE = SEVERITIES = "error", "warning", "note"
# As errors, these say that the device refuses.
REFUSALS = "unsupported", "refused", "removed", "memory", "cores"
NUMERICS = "drift", "overflow", "nan", "underflow", "lost-updates"  # Only values show these.
KINDS = (
    *REFUSALS,
    *NUMERICS,
    *"wrong-result device-fault may-refuse ignored-option recompile fallback sync graph-size".split(),
    *"replicas graph-break launch-bound ended deprecated warning unmeasured crash stopped incomplete".split(),
)


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: str  # An error fails the check.
    title: str
    cause: str
    fix: str
    source: dict[str, Any] | None
    count: int = 1


def _line(place: Source) -> dict[str, Any]:
    return {"file": place.file, "line": place.line, "module": place.module, "code": code_at(place)}


def located(source: Sequence[Any] | None) -> dict[str, Any] | None:
    """Convert a journaled source to the user's own line. If that called a library, `library` is its line."""
    if not source or not (place := Source(*source[:4])).file:
        return None
    if not source[4:]:
        return _line(place)
    return _line(Source(*source[4])) | {"library": _line(place)}


def parse_kinds(value: str | Collection[str]) -> list[str]:
    """Parse the value of `--fail-on`, which lists kinds of finding or severities."""
    text = value if isinstance(value, str) else ",".join(map(str, value))
    words, legal = text.lower().replace(",", " ").split(), dict.fromkeys((*SEVERITIES, *KINDS))
    if not words or (set(words) - set(legal)):
        raise ValueError(f"{text!r} is no kind of finding or severity. Choose from {', '.join(legal)}")
    return words
