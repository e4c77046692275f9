"""The executable cache: machine code that XLA and LLVM built for this host, kept on disk.

Loading machine code runs it, so it is kept apart from the compile cache, which others may write to, and only
this user's own files are read. Losing any of it costs a build and nothing else.
"""

import fcntl
import hashlib
import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from localneuron import settings
from localneuron.compiler.cache.log import cache_log
from localneuron.compiler.cache.store import is_private

# Raise the number with any change to a file's layout. Files of other versions are ignored.
_MAGIC = b"localneuron host executable 1\n"
_DIGEST_BYTES = 32
_LOCATION, _BUILD_LOCKS = "location", "turns"
_CACHE_FOLDER = re.compile(r"[0-9a-f]{16}")
_FILE = re.compile(r"([0-9a-f]{64}\.xla|MODULE_.+\.wanted|location|turns)(\.[0-9a-f]{8}\.partial)?")
_TRIMS_PER_FILLING = 16


def root() -> Path:
    named = settings.HOST_CACHE.get()
    folder = named or os.path.join(settings.XDG_CACHE_HOME.get(), "localneuron", "executables")
    return Path(os.path.abspath(os.path.expanduser(folder)))


def _is_private_folder(folder: Path) -> bool:
    found = folder.lstat()
    return stat.S_ISDIR(found.st_mode) and is_private(found)


@cache
def _warn_unusable(folder: Path, why: str) -> None:
    text = "[localneuron] Host executables are not kept in %s: %s. Set %s to a folder of your own."
    cache_log.warning(text, folder, why, settings.HOST_CACHE.name)


class ExecutableCache:
    """The executables of one compile cache's graphs. A new compile cache thus starts fully cold."""

    bytes_until_trim = 0  # All caches share one limit of size.

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    def of(cls, location: str) -> "ExecutableCache | None":
        """Open the cache for the compile cache at `location`. Return None if it is off or unusable."""
        if not settings.HOST_CACHE_MB.get():
            return None
        host_cache = cls(_folder_for(location))
        try:
            host_cache._folder.mkdir(0o700, parents=True, exist_ok=True)
            if not _is_private_folder(host_cache._folder):
                _warn_unusable(host_cache._folder, "it is another user's, or others may write to it")
                return None
        except OSError as error:
            _warn_unusable(host_cache._folder, str(error.strerror))
            return None
        if host_cache._read(_LOCATION) is None:
            host_cache._write(_LOCATION, os.fsencode(location))
        return host_cache

    def _read(self, name: str) -> bytes | None:
        with suppress(OSError):
            fd = os.open(self._folder / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            with open(fd, "rb") as file:
                return file.read() if is_private(os.fstat(fd)) else None
        return None

    def _write(self, name: str, data: bytes) -> None:
        unfinished = self._folder / f"{name}.{secrets.token_hex(4)}.partial"
        try:
            with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(data)
            unfinished.replace(self._folder / name)
        except FileNotFoundError:
            pass  # It has just been cleaned.
        except OSError as error:
            _warn_unusable(self._folder, str(error.strerror))
        finally:
            _remove(unfinished)

    def load(self, key: str) -> bytes | None:
        """Return the executable, or None if it is missing or its checksum is wrong."""
        data, start = self._read(f"{key}.xla") or b"", len(_MAGIC) + _DIGEST_BYTES
        if data[:start] != _header(key, data[start:]):
            return None
        with suppress(OSError):
            os.utime(self._folder / f"{key}.xla")
        return data[start:]

    def store(self, key: str, executable: bytes) -> None:
        self._write(f"{key}.xla", _header(key, executable) + executable)
        ExecutableCache.bytes_until_trim -= len(executable)
        if ExecutableCache.bytes_until_trim < 0:
            most = settings.HOST_CACHE_MB.get() * 2**20
            ExecutableCache.bytes_until_trim = most // _TRIMS_PER_FILLING
            _trim(most - ExecutableCache.bytes_until_trim)

    @contextmanager
    def build_lock(self, key: str) -> Iterator[None]:
        """Wait while another process builds this executable. If locking fails, both build it."""
        with ExitStack() as stack:
            with suppress(OSError):
                fd = os.open(self._folder / _BUILD_LOCKS, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                stack.callback(os.close, fd)
                fcntl.lockf(fd, fcntl.LOCK_EX, 1, int(key[:12], 16))
            yield

    def request_build(self, entry_key: str, variant: str) -> None:
        """Record that a trial run needed this variant of an entry's executable, to be built later."""
        self._write(f"{entry_key}.{variant}.wanted", b"")

    def drop_request(self, entry_key: str, variant: str) -> None:
        _remove(self._folder / f"{entry_key}.{variant}.wanted")

    def build_requests(self) -> dict[str, list[str]]:
        """Map each compile cache entry to the variants of it that were requested."""
        requests: dict[str, list[str]] = {}
        for path in sorted(self._folder.glob("MODULE_*.*.wanted")):
            entry_key, _, variant = path.stem.rpartition(".")
            requests.setdefault(entry_key, []).append(variant)
        return requests


def _folder_for(location: str) -> Path:
    return root() / hashlib.sha256(os.fsencode(location)).hexdigest()[:16]


def _header(key: str, executable: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(key.encode() + executable).digest()


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _children(folder: Path, pattern: re.Pattern[str]) -> Iterator[tuple[Path, os.stat_result]]:
    with suppress(OSError):
        for name in filter(pattern.fullmatch, os.listdir(folder)):
            with suppress(FileNotFoundError):
                yield folder / name, (folder / name).lstat()


def _cache_folders() -> list[Path]:
    """List this user's cache folders, with the most recently written first."""
    found = sorted(_children(root(), _CACHE_FOLDER), key=lambda child: -child[1].st_mtime)
    return [path for path, status in found if stat.S_ISDIR(status.st_mode) and is_private(status)]


def _location_of(folder: Path) -> str:
    return os.fsdecode(ExecutableCache(folder)._read(_LOCATION) or b"")


def recent_locations() -> Iterator[str]:
    """Yield the locations of the compile caches that this user has used recently."""
    return map(_location_of, _cache_folders())


def _empty(folder: Path) -> None:
    for path, _ in _children(folder, _FILE):
        _remove(path)
    with suppress(OSError):
        folder.rmdir()


def clear(location: str) -> None:
    if _folder_for(location) in _cache_folders():
        _empty(_folder_for(location))


def _trim(most_bytes: int) -> None:
    """Delete the folders of compile caches that are gone, then the least recently used executables."""
    files = []
    for folder in _cache_folders():
        location = _location_of(folder)
        if os.path.isabs(location) and not os.path.exists(location):
            _empty(folder)
        files += [child for child in _children(folder, _FILE) if ".xla" in child[0].suffixes]
    for path, status in sorted(files, key=lambda child: -child[1].st_mtime):
        most_bytes -= status.st_size
        if most_bytes < 0:
            _remove(path)
