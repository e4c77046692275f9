"""Format findings for a code host, as GitHub workflow commands or SARIF 2.1.0."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from localneuron import version
from localneuron.analysis.check import budgets, text, verdict
from localneuron.analysis.check.summary import Report
from localneuron.runtime_log import printable

Annotation = dict[str, Any]  # A finding, with the `severity` that it has under `--fail-on`.

_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}
_IN_MESSAGES = {ord(character): f"%{ord(character):02X}" for character in "%\r\n"}
_IN_PROPERTIES = _IN_MESSAGES | {ord(character): f"%{ord(character):02X}" for character in ":,"}


def of_report(report: Report, with_verdict: bool = True) -> list[Annotation]:
    """List the findings, the budgets that were not met, and any verdict other than PASS."""
    found = [
        finding | {"severity": "error"} if text.is_flagged(report, finding) else finding
        for finding in report["findings"]
    ]
    rest = [("budget", budgets.describe(row)) for row in report["budgets"] if not row["is_met"]]
    if with_verdict and report["outcome"] != verdict.PASS:
        rest.append(("verdict", "{}. {} ({})".format(*text.headline(report), text.setting(report))))
    return found + [without_line(kind, title) for kind, title in rest]


def without_line(kind: str, title: str) -> Annotation:
    return {
        "kind": kind,
        "severity": "error",
        "title": title,
        "cause": "",
        "fix": "",
        "source": None,
        "count": 1,
    }


def _path(source: Mapping[str, Any]) -> Path:
    """Return the file's path, relative to the repository's root if it is inside it."""
    path, root = Path(source["file"]).resolve(), Path(os.environ.get("GITHUB_WORKSPACE") or ".").resolve()
    return path.relative_to(root) if path.is_relative_to(root) else path


def _line(annotation: Annotation) -> Mapping[str, Any] | None:
    source = annotation["source"]
    return source if source and source["line"] > 0 and not source["file"].startswith("<") else None


def _message(annotation: Annotation) -> str:
    library = (annotation["source"] or {}).get("library")
    parts = {"In": text.place(library), "Cause": annotation["cause"], "Fix": annotation["fix"]}
    lines = [text.title_of(annotation), *(f"{label}: {part}" for label, part in parts.items() if part)]
    return "\n".join(map(printable, "\n".join(lines).splitlines()))


def workflow_commands(annotations: Iterable[Annotation]) -> Iterator[str]:
    for each in annotations:
        properties = {"file": _path(source), "line": source["line"]} if (source := _line(each)) else {}
        properties["title"] = f"localneuron: {each['kind']}"
        listed = ",".join(
            f"{name}={str(value).translate(_IN_PROPERTIES)}" for name, value in properties.items()
        )
        yield f"::{_COMMANDS[each['severity']]} {listed}::{_message(each).translate(_IN_MESSAGES)}"


def _result(annotation: Annotation, source: Mapping[str, Any]) -> dict[str, Any]:
    path = _path(source)
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path))
    location = {"artifactLocation": {"uri": uri}, "region": {"startLine": source["line"]}}
    return _notification(annotation) | {
        "ruleId": annotation["kind"],
        "locations": [{"physicalLocation": location}],
    }


def _notification(annotation: Annotation) -> dict[str, Any]:
    # Brackets would make a link of a user's text, and braces a placeholder.
    plain = _message(annotation).translate({ord("["): "\\[", ord("]"): "\\]", ord("{"): "{{", ord("}"): "}}"})
    return {"level": annotation["severity"], "message": {"text": plain}}


def sarif(annotations: Iterable[Annotation]) -> str:
    """Render SARIF. A finding without a line becomes a notification, since GitHub needs one for a result."""
    results, notifications = [], []
    for each in annotations:
        if source := _line(each):
            results.append(_result(each, source))
        else:
            notifications.append(_notification(each))
    rules = [{"id": kind} for kind in sorted({result["ruleId"] for result in results})]
    run = {
        "tool": {"driver": {"name": "localneuron", "version": version.LOCALNEURON, "rules": rules}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notifications}],
        "results": results,
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=1) + "\n"
