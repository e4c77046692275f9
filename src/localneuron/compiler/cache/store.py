"""The interface to a cache's storage, and the store for a local folder. `s3` has the other store.

File names are relative, with `/` between their parts.
"""

import fcntl
import os
import secrets
import stat
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from localneuron import settings
from localneuron.errors import HostError
from localneuron.files.temporary import is_at
from localneuron.files.update import try_lock

MAX_FILE_BYTES = 2**31


class FileInfo(NamedTuple):
    nbytes: int
    modified: float


class Lock(NamedTuple):
    release: Callable[[], None]
    was_abandoned: bool  # Its last owner died while holding it.


class Store(Protocol):
    """The files and locks of one cache. If the storage fails, a method raises `HostError`."""

    location: str
    poll_seconds: float

    def read(self, name: str) -> bytes | None:
        """Return the file's bytes, or None if there is no such file."""

    def exists(self, name: str) -> bool:
        """Whether there is such a file or folder."""

    def write(self, name: str, data: bytes) -> None:
        """Write atomically: a reader sees all of the file or none of it."""

    def touch(self, name: str) -> None:
        """Mark an empty file as used now, if the storage allows it."""

    def remove(self, name: str) -> None:
        """Remove the file, if it exists."""

    def files(self, prefix: str, may_lag: bool = False) -> dict[str, FileInfo]:
        """The files, up to three parts deep, whose names start with `prefix`.

        With `may_lag` the cost does not grow with the cache, but a large one's newest files may be missing.
        """

    def try_lock(self, name: str) -> Lock | None:
        """Take the lock, or return None if a living process holds it."""

    def is_locked(self, name: str) -> bool: ...


def unusable(location: str, cause: str, fix: str) -> HostError:
    elsewhere = f"name another cache with {settings.COMPILE_CACHE_URL.name} or --cache_dir, or use --no_cache"
    return HostError(f"Cannot use the compile cache at {location}", cause=cause, fix=f"{fix}, {elsewhere}.")


_ATTEMPTS = 5
_DEPTH = 3
_NAMES_PER_SEARCH = 128  # A listing of N names is reused for N / 128 searches.
# Others may write to a shared cache: so follow no symbolic link and block on no pipe.
_SAFE_OPEN = os.O_NOFOLLOW | os.O_NONBLOCK


def is_private(found: os.stat_result) -> bool:
    """Whether a file is this user's, and nobody else may write to it."""
    return found.st_uid == os.geteuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


class FolderStore:
    """A cache in a folder. It uses file locks, which the kernel frees when their holder dies."""

    poll_seconds = 0.05

    def __init__(self, location: str, is_private_cache: Callable[[], bool] = bool) -> None:
        self.location, self._is_private_cache = location, is_private_cache
        self._root = Path(location)
        self._listings: dict[Path, tuple[list[str], int]] = {}  # With the searches that each has left.

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"{error.strerror}: {error.filename}" if error.filename else str(error.strerror)
            raise unusable(self.location, cause, "Give it room and make it writable") from None

    def _make_folder(self, folder: Path) -> None:
        mode = 0o755 if self._is_private_cache() else 0o777
        for each in (*reversed(folder.relative_to(self._root).parents), folder):
            (self._root / each).mkdir(mode, parents=True, exist_ok=True)

    def make_folder(self, name: str) -> None:
        with self._translating_errors():
            self._make_folder(self._root / name)

    def _create(self, path: Path, flags: int) -> int:
        mode = 0o644 if self._is_private_cache() else 0o666
        for _ in range(_ATTEMPTS - 1):
            with suppress(FileNotFoundError):  # A clean-up may take the folder away between two steps.
                self._make_folder(path.parent)
                return os.open(path, flags | os.O_CREAT | _SAFE_OPEN, mode)
        return os.open(path, flags | os.O_CREAT | _SAFE_OPEN, mode)

    def _open(self, name: str) -> BinaryIO | None:
        path = self._root / name
        with suppress(FileNotFoundError):
            found = path.lstat()
            if stat.S_ISREG(found.st_mode) and found.st_size <= MAX_FILE_BYTES:
                fd = os.open(path, os.O_RDONLY | _SAFE_OPEN)
                if is_private(os.fstat(fd)) or not self._is_private_cache():
                    return open(fd, "rb")
                os.close(fd)
        return None

    def read(self, name: str) -> bytes | None:
        with self._translating_errors():
            if (file := self._open(name)) is None:
                return None
            with file:
                return file.read()

    def exists(self, name: str) -> bool:
        with self._translating_errors(), suppress(FileNotFoundError, NotADirectoryError):
            found = (self._root / name).lstat()
            is_plain = stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)
            return is_plain and (is_private(found) or not self._is_private_cache())
        return False

    def write(self, name: str, data: bytes) -> None:
        path = self._root / name
        unfinished = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
        with self._translating_errors():
            try:
                with open(self._create(unfinished, os.O_WRONLY | os.O_EXCL), "wb") as file:
                    file.write(data)
                with suppress(FileNotFoundError):  # Cleaned away, as it might have been a moment later.
                    unfinished.replace(path)
            except BaseException:
                with suppress(OSError):
                    unfinished.unlink()
                raise

    def touch(self, name: str) -> None:
        with suppress(OSError):
            os.utime(self._root / name, follow_symlinks=False)

    def remove(self, name: str) -> None:
        with self._translating_errors():
            (self._root / name).unlink(missing_ok=True)
        with suppress(OSError):
            for folder in Path(name).parents[:-1]:
                (self._root / folder).rmdir()

    def files(self, prefix: str, may_lag: bool = False) -> dict[str, FileInfo]:
        parent, _, start = prefix.rpartition("/")
        folder = Path(parent)
        with self._translating_errors():
            names = self._recent_names(folder) if may_lag else self._names(folder)
            first, last = (bisect_left(names, start + end) for end in ("", chr(sys.maxunicode)))
            return dict(self._walk(folder, names[first:last]))

    def _names(self, folder: Path) -> list[str]:
        with suppress(FileNotFoundError):
            return sorted(os.listdir(self._root / folder))
        return []

    def _recent_names(self, folder: Path) -> list[str]:
        names, searches = self._listings.get(folder, ([], 0))
        if not searches:
            names = self._names(folder)
            searches = 1 + len(names) // _NAMES_PER_SEARCH
        self._listings[folder] = names, searches - 1
        return names

    def _walk(self, folder: Path, children: Iterable[str]) -> Iterator[tuple[str, FileInfo]]:
        for child in (folder / name for name in children):
            with suppress(FileNotFoundError):
                found = (self._root / child).lstat()
                if stat.S_ISREG(found.st_mode):
                    yield str(child), FileInfo(found.st_size, found.st_mtime)
                elif stat.S_ISDIR(found.st_mode) and len(child.parts) < _DEPTH:
                    yield from self._walk(child, self._names(child))

    def try_lock(self, name: str) -> Lock | None:
        """Take the lock, and write our process id into its file.

        A holder removes the file before it unlocks. So a file that already has content was abandoned.
        """
        path = self._root / name
        with self._translating_errors():
            fd = self._create(path, os.O_RDWR)
            try:
                if try_lock(fd, fcntl.LOCK_EX) and is_at(fd, path):
                    was_abandoned = os.fstat(fd).st_size > 0
                    for leftover in path.parent.glob("*.partial") if was_abandoned else ():
                        leftover.unlink(missing_ok=True)  # Only the lock's holder writes in its folder.
                    os.pwrite(fd, f"{os.getpid():<10}\n".encode(), 0)
                    return Lock(partial(_release, fd, path), was_abandoned)
            except BaseException:
                os.close(fd)
                raise
            os.close(fd)
            return None

    def is_locked(self, name: str) -> bool:
        with self._translating_errors():
            if (file := self._open(name)) is None:
                return False
            with file:
                return not try_lock(file.fileno(), fcntl.LOCK_SH)


def _release(fd: int, path: Path) -> None:
    with suppress(OSError):
        if is_at(fd, path):
            path.unlink()
            path.parent.rmdir()  # If nothing was stored.
    os.close(fd)
