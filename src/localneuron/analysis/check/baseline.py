"""A file of findings that a project has accepted, which then fail no check.

A finding is known by its kind, its file and the text of its line, so it stays accepted when lines move.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from localneuron import files
from localneuron.analysis.check.finding import KINDS, SEVERITIES, Finding
from localneuron.errors import InputError, is_library

FORMAT_VERSION = 1
_FIELDS = "kind", "severity", "title", "file", "code", "library", "reason"
_NEVER_ADDED = "crash", "stopped", "incomplete"  # They say that the check did not finish.
_COUNTS = re.compile(r"\b\d[\d,.]*(?:e[+-]?\d+)?|(?<=recompile)s")

Accepted = dict[str, str]


def _in_package(file: str) -> str:
    return file.rpartition("-packages" + os.sep)[2]


def comparable(field: str, text: str) -> str:
    """Normalise a field, so that formatting, comments, the OS and the run's length do not change it."""
    if field == "title":
        text = _COUNTS.sub("", text)
    elif field == "code":
        text = re.sub(r"\s+#.*", "", text).replace("'", '"')
    elif field in ("file", "library"):
        return os.path.normpath(text.strip().replace("\\", "/"))
    return "".join(text.split())


def _checked(row: Any, subject: str, number: int) -> Accepted:
    def invalid(cause: str) -> InputError:
        return InputError(subject, cause=f"entry {number} {cause}")

    if not isinstance(row, dict):
        raise invalid("is not a JSON object")
    if unknown := row.keys() - set(_FIELDS):
        raise invalid(f"has the field {min(unknown)[:80]!r}, and the fields are {', '.join(_FIELDS)}")
    if odd := [name for name, value in row.items() if not isinstance(value, str)]:
        raise invalid(f"has a {odd[0]} that is not a string")
    entry = row | {name: row[name].strip().lower() for name in ("kind", "severity") if name in row}
    if entry.get("kind") not in KINDS:
        raise invalid(f"needs a kind, which is one of {', '.join(KINDS)}")
    if entry.get("severity", SEVERITIES[0]) not in SEVERITIES:
        raise invalid(f"has a severity that is none of {', '.join(SEVERITIES)}")
    return entry


def _read(path: str) -> list[Accepted]:
    subject = f"Invalid baseline: {path}"
    table = files.parse_object(files.read_text(path, "baseline"), subject)
    if not isinstance(rows := table.get("accepted"), list):
        raise InputError(
            subject, cause='it has no list named "accepted"', fix="Make one with --update-baseline."
        )
    if table.get("format") != FORMAT_VERSION:
        cause = f"its format is {table.get('format')!r:.40}, and this release reads {FORMAT_VERSION}"
        raise InputError(subject, cause=cause)
    return [_checked(row, subject, number) for number, row in enumerate(rows, 1)]


class Baseline:
    """The accepted findings. An entry matches one finding, or without `code` all that share its fields."""

    def __init__(self, path: str, is_updating: bool = False) -> None:
        """Read the file. With `is_updating`, new findings are added, and the file need not exist yet."""
        self.path, self.is_updating = os.path.abspath(path), is_updating
        self.entries = [] if is_updating and not os.path.exists(path) else _read(path)
        self._used: set[int] = set()

    def _entry_of(self, finding: Finding) -> Accepted:
        entry = {"kind": finding.kind, "severity": finding.severity, "title": finding.title}
        source, file = finding.source or {}, (finding.source or {}).get("file", "")
        if file and not file.startswith("<"):
            file = _in_package(file) if is_library(file) else os.path.relpath(file, Path(self.path).parent)
        entry |= {"file": file, "code": source.get("code", "")}
        return entry | ({"library": _in_package(source["library"]["file"])} if "library" in source else {})

    def _matching(self, found: Accepted) -> Iterator[int]:
        def agrees(field: str, text: str) -> bool:
            if field == "severity":
                return SEVERITIES.index(text) <= SEVERITIES.index(found[field])
            return field == "reason" or comparable(field, text) == comparable(field, found.get(field, ""))

        return (i for i, entry in enumerate(self.entries) if all(map(agrees, entry, entry.values())))

    def split(self, findings: Iterable[Finding]) -> tuple[list[Finding], list[Finding]]:
        """Split findings into the new ones and the accepted ones."""
        new, accepted, self._used = list[Finding](), list[Finding](), set()
        for finding in findings:
            found = self._entry_of(finding)
            free = (i for i in self._matching(found) if i not in self._used or "code" not in self.entries[i])
            position = next(free, None)
            if position is None and self.is_updating and finding.kind not in _NEVER_ADDED:
                position = len(self.entries)
                self.entries.append(found)
            if position is not None:
                self._used.add(position)
            (new if position is None else accepted).append(finding)
        return new, accepted

    @property
    def unused(self) -> int:
        """The number of entries that matched no finding in the last `split`."""
        return len(self.entries) - len(self._used)

    def save(self, drops_unused: bool) -> None:
        kept = [entry for i, entry in enumerate(self.entries) if i in self._used or not drops_unused]
        kept.sort(key=lambda entry: [entry.get(field, "") for field in ("file", "kind", "code", "title")])
        with files.atomic_write(self.path) as file:
            file.write(json.dumps({"format": FORMAT_VERSION, "accepted": kept}, indent=2).encode() + b"\n")
