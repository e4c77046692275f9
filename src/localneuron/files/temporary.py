"""The hidden files and folders of saves in progress.

A writer holds a lock on its own. The kernel frees that when the writer dies, which tells a killed save's
leftovers from a live writer's work.
"""

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

NAME = re.compile(r"\.[^/]+\.[0-9a-f]{8}\.partial")
SWITCH = "current"  # While a hidden folder has this link, saved files may be reached through it.
_LOCK = "lock"  # NFS cannot lock a folder, so a hidden folder holds a file for that.


def new_name(stem: str) -> str:
    return f".{stem[:50]}.{secrets.token_hex(4)}.partial"


def is_at(fd: int, path: Path) -> bool:
    """Whether `path` still names this open file."""
    try:
        return os.path.samestat(os.fstat(fd), path.lstat())
    except FileNotFoundError:
        return False


def _create_locked(path: Path, mode: int) -> int | None:
    """Create and lock a file. None if another save cleared it away before it was locked."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    with suppress(OSError):  # Where there are no locks, nothing is cleared either.
        fcntl.flock(fd, fcntl.LOCK_EX)
    if is_at(fd, path):
        return fd
    os.close(fd)
    return None


@contextmanager
def hidden_file(target: Path, mode: int) -> Iterator[tuple[Path, int]]:
    """Create a locked temporary file beside `target`. Yields its path and descriptor."""
    while (fd := _create_locked(path := target.with_name(new_name(target.name)), mode)) is None:
        pass
    try:
        yield path, fd
    finally:
        with suppress(OSError):
            path.unlink()
        os.close(fd)


@contextmanager
def hidden_folder(parent: Path) -> Iterator[Path]:
    fd = None
    while fd is None:
        (path := parent / new_name("save")).mkdir(0o700)
        with suppress(FileNotFoundError, FileExistsError):  # Another save is clearing it away.
            fd = _create_locked(path / _LOCK, 0o600)
    try:
        yield path
    finally:
        os.close(fd)
        remove(path)


def abandoned(folder: Path) -> Iterator[Path]:
    """Yield the leftovers of this user's killed saves. Each is locked until the caller asks for the next."""
    names: list[str] = []
    with suppress(OSError):
        names = os.listdir(folder)
    for path in [folder / name for name in names if name.endswith(".partial") and NAME.fullmatch(name)]:
        if (fd := _lock_if_abandoned(path)) is not None:
            try:
                yield path
            finally:
                os.close(fd)


def _lock_if_abandoned(path: Path) -> int | None:
    fd = None
    with suppress(OSError):
        if path.lstat().st_uid == os.geteuid() and not path.is_symlink():
            lock, creation = (path / _LOCK, os.O_CREAT) if path.is_dir() else (path, 0)
            fd = os.open(lock, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | creation, 0o600)
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if is_at(fd, lock):
                return fd
    if fd is not None:
        os.close(fd)
    return None


def remove(path: Path) -> None:
    if not path.is_dir():
        with suppress(OSError):
            path.unlink()
    elif not (path / SWITCH).is_symlink():
        shutil.rmtree(path, ignore_errors=True)


def clear_abandoned(folder: Path) -> None:
    for path in abandoned(folder):
        remove(path)
