"""Read the small text and JSON files that users write, with clear errors."""

import json
import os
from typing import Any

from localneuron.errors import InputError

MAX_TEXT_BYTES = 16 * 2**20


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with newlines normalised. `what` names the file in errors."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {what} {os.fspath(path)}", cause=str(error.strerror)) from None
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"Invalid {what}: {os.fspath(path)}", cause=f"it has over {MAX_TEXT_BYTES:,} bytes")
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def parse_object(text: str, subject: str) -> dict[str, Any]:
    """Parse a JSON object, and refuse conflicting keys. `subject` is the first line of any error."""

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(pairs)
        for key, value in pairs:
            if table[key] is not value and table[key] != value:
                raise InputError(
                    subject, cause=f"it gives {key[:80]!r} two values", fix="Remove one of them."
                )
        return table

    try:
        table = json.loads(text, object_pairs_hook=unambiguous)
    except json.JSONDecodeError as error:
        cause = f"it is not JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        raise InputError(subject, cause=cause if text.strip() else "it is empty") from None
    except RecursionError:
        raise InputError(subject, cause="it is nested too deeply") from None
    except ValueError as error:
        if isinstance(error, InputError):
            raise
        raise InputError(subject, cause="it holds a number with too many digits") from None
    if not isinstance(table, dict):
        raise InputError(subject, cause=f"it holds a {type(table).__name__}, not a JSON object")
    return table
