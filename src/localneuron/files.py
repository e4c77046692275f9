"""Writing files so that a reader never sees half of one, and reading those that users write."""

import codecs
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from localneuron.errors import HostError, InputError

MAX_TEXT_BYTES = 16 * 2**20


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once the block has ended without an error."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        if target.exists() and not target.is_file() and not target.is_dir():
            # Renaming over a device such as /dev/null would replace it.
            with open(target, "wb") as stream:
                yield stream
            return
        with open(partial, "x+b") as file:
            yield file
        os.replace(partial, target)
    except OSError as error:
        raise _unwritable(path, target.parent, error) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def make_folder(path: str | os.PathLike[str]) -> Path:
    folder = Path(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(path, folder, error) from None
    return folder


def _unwritable(path: str | os.PathLike[str], folder: Path, error: OSError) -> HostError:
    return HostError(
        f"Cannot write {os.fspath(path)}",
        cause=f"{error.strerror or error} (folder: {folder})",
        fix="Choose a folder that exists, is writable and has free space.",
    )


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """A small file as any program saves it, with plain line ends. `what` names it in errors."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {what} {os.fspath(path)}", cause=str(error.strerror)) from None
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"Invalid {what}: {os.fspath(path)}", cause=f"it has over {MAX_TEXT_BYTES:,} bytes")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def parse_object(text: str, subject: str) -> dict[str, Any]:
    """A JSON object. `subject` is the first line of any error."""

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
