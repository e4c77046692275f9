"""The temporary folder that holds a run's file changes, and the rules for which of them reach the disk.

Everything in it is a plain file, so all the run's processes share it:

    upper/      what the run wrote, each file under its absolute path
    marks/      notes about paths, one folder for each `Mark`
    shared      the folders that the run changes directly, such as the simulator's state folder
    diverged    exists once the run has seen zeros, or has had a change skipped
    zeros       exists once the run has seen zeros
    aside       exists if the run is on the overlay although it computes values
    kernel      exists if the run is on the kernel's overlayfs
"""

import fcntl
import hashlib
import os
import posix  # The functions of `os` as they were before `calls` replaced them.
import re
import stat
from _io import open as real_open
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import cached_property

from localneuron import settings, system

SHARED_MEMORY = "/dev/shm"
IPC_OBJECT = re.compile(rf"{SHARED_MEMORY}/(sem\.[^/]+|[^/.]+)$")

# These hold compiled code and no results, so zeros cannot get into them. In the compile cache that is true
# only of the graphs' entries: libraries keep whole models, with their weights, beside those.
_CODE_CACHES = re.compile(
    r"/(__pycache__|\.pytest_cache|torch_extensions|torchinductor_[^/]+"
    r"|neuronxcc-[^/]+\+localneuron($|/MODULE_[^/]+\+[0-9a-f]{8})"
    r"|localneuron/executables|modules/(transformers|datasets)_modules)(/|$)"
)
_HUB_REPOSITORY = r"/(models|datasets|spaces)--[^/]+/"
# What huggingface_hub keeps beside its downloads, and the downloads that it has not finished.
_HUB_RECORDS = re.compile(
    rf"{_HUB_REPOSITORY}(refs/|trees/|\.no_exist/|blobs/[^/]+\.incomplete$)"
    rf"|/\.locks{_HUB_REPOSITORY}|/\.cache/huggingface/download/|/xet/(logs|https?_[^/]+)/"
)
_HUB_SNAPSHOT = re.compile(rf"{_HUB_REPOSITORY}snapshots/")
_LOG = re.compile(r"([/._-]logs?(\.txt|\.\d+)?|/nohup\.out|/std(out|err)(\.txt)?)$")


class Mark(StrEnum):
    DELETED = "deleted"  # The run deleted this real path. The kernel's overlayfs has whiteouts instead.
    CREATED = "created"  # The Python overlay let the run create this real path.
    OURS = "ours"  # A cache entry, dump or profile that localneuron wrote.
    LOG = "log"
    DOWNLOAD = "download"  # The note is the file's `version` when the download ended.
    MAPPED = "mapped"  # It was mapped for writing when zeros appeared, so its times prove nothing.


def computes_no_values() -> bool:
    # File functions call this, and describing a bad value reads a file. Others report such a value.
    switches = settings.DRY, settings.EXTRACT_GRAPHS_ONLY
    try:
        return any(switch.parse(os.environ.get(switch.name, "").strip() or "0") for switch in switches)
    except ValueError:
        return True


def status_of(path: str) -> os.stat_result | None:
    try:
        return posix.lstat(path)
    except OSError:
        return None


def is_folder(found: os.stat_result | None) -> bool:
    return found is not None and stat.S_ISDIR(found.st_mode)


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def is_system(path: str) -> bool:
    return f"{path}/".startswith(("/proc/", "/sys/", "/dev/")) and not is_within(path, SHARED_MEMORY)


def ancestry(path: str) -> Iterator[str]:
    """An absolute path, then each folder above it except the root."""
    while path.strip("/"):
        yield path
        path = os.path.dirname(path)


def version(found: os.stat_result) -> str:
    return f"{found.st_size} {found.st_mtime_ns}"


def _mapped_for_writing() -> set[str]:
    """The files that this process may be changing through memory."""
    with suppress(FileNotFoundError), real_open("/proc/self/maps", "rb") as maps:
        return set(map(os.fsdecode, re.findall(rb" rw-s [^/\n]*(/.*)", maps.read())))
    paths = set()
    for fd in map(int, posix.listdir("/dev/fd")):  # Python keeps a mapped file open, for reading and writing.
        with suppress(OSError):
            if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR:
                paths.add(system.path_of(fd))
    return paths


class Store:
    def __init__(self, folder: str) -> None:
        self.folder, self.upper = folder, f"{folder}/upper"
        self.is_closed = self._has_diverged = self._has_seen_zeros = False

    def create(self, shared: Sequence[str]) -> None:
        for name in ("upper", "marks", *(f"marks/{kind}" for kind in Mark)):
            posix.mkdir(f"{self.folder}/{name}")
        with real_open(f"{self.folder}/shared", "wb") as file:
            file.write(os.fsencode("\0".join([self.folder, *shared])))

    @cached_property
    def shared(self) -> list[str]:
        with real_open(f"{self.folder}/shared", "rb") as file:
            return os.fsdecode(file.read()).split("\0")

    def is_active(self) -> bool:
        return not self.is_closed and (computes_no_values() or self.is_set_aside)

    @cached_property
    def is_set_aside(self) -> bool:
        return self.flag("aside") is not None

    # Flags and marks

    def flag(self, name: str) -> os.stat_result | None:
        return status_of(f"{self.folder}/{name}")

    def set_flag(self, name: str) -> None:
        with suppress(FileExistsError, FileNotFoundError):
            posix.close(posix.open(f"{self.folder}/{name}", os.O_CREAT | os.O_EXCL, 0o600))

    def has_diverged(self) -> bool:
        self._has_diverged = self._has_diverged or posix.access(f"{self.folder}/diverged", os.F_OK)
        return self._has_diverged

    def diverge(self) -> None:
        if not self._has_diverged:
            self.set_flag("diverged")
            self._has_diverged = True

    def note_zeros(self) -> None:
        if self._has_seen_zeros:
            return
        self._has_seen_zeros = True
        self.set_flag("zeros")
        self.diverge()
        for path in _mapped_for_writing():
            self.mark(Mark.MAPPED, path)

    def _marker(self, kind: Mark, path: str) -> str:
        return f"{self.folder}/marks/{kind}/{hashlib.sha256(os.fsencode(path)).hexdigest()}"

    def mark(self, kind: Mark, path: str, note: str = "") -> None:
        with real_open(self._marker(kind, path), "wb") as file:
            file.write(os.fsencode(f"{note}\0{path}"))

    def unmark(self, kind: Mark, path: str) -> None:
        with suppress(FileNotFoundError):
            posix.unlink(self._marker(kind, path))

    def has_mark(self, kind: Mark, path: str) -> bool:
        return posix.access(self._marker(kind, path), os.F_OK)

    def note(self, kind: Mark, path: str) -> str | None:
        with suppress(FileNotFoundError), real_open(self._marker(kind, path), "rb") as file:
            return file.read().partition(b"\0")[0].decode()
        return None

    def marked(self, kind: Mark) -> Iterator[tuple[str, str]]:
        """Each path with this mark, and its note."""
        for name in posix.listdir(folder := f"{self.folder}/marks/{kind}"):
            with suppress(FileNotFoundError), real_open(f"{folder}/{name}", "rb") as file:
                note, _, path = os.fsdecode(file.read()).partition("\0")
                yield path, note

    # Which changes are kept

    def is_exempt(self, path: str) -> bool:
        """Whether every change to this path is kept, because it is no file of the user's."""
        caches = (path[: match.end()] for match in _CODE_CACHES.finditer(path))
        return (
            any(is_within(path, folder) for folder in self.shared)
            or any(not is_within(posix.getcwd(), cache) for cache in caches)
            or _HUB_RECORDS.search(path) is not None
            or any(self.has_mark(Mark.OURS, each) for each in ancestry(path))
        )

    def is_log(self, path: str) -> bool:
        return _LOG.search(path) is not None or self.has_mark(Mark.LOG, path)

    def keeps_new(self, path: str, found: os.stat_result) -> bool:
        """Whether a new file is kept even if it was written after the first zeros."""
        if stat.S_ISLNK(found.st_mode):
            return _HUB_SNAPSHOT.search(path) is not None
        is_download = self.note(Mark.DOWNLOAD, path) == version(found)
        return stat.S_ISREG(found.st_mode) and (is_download or self.is_log(path))


def is_temporary(path: str, mode: int, temporary_folder: str) -> bool:
    """Whether a new path with this type and mode looks as `mkdtemp` or `mkstemp` would make it."""
    folder, name = os.path.split(path)
    is_random = re.match(r"tmp|cc\w{6}(\.|$)", name)  # Python's and mktemp's names, and the C compiler's.
    is_private = mode == stat.S_IFDIR | 0o700 or (mode == stat.S_IFREG | 0o600 and is_random)
    return bool(is_private) and folder in (temporary_folder, SHARED_MEMORY)
