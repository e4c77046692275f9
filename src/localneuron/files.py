"""Writing files so that a reader never sees half of one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from localneuron.errors import HostError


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
