"""The file system as a run that computes no values sees it: the real one, with the run's changes on top.

The changes are plain files in a temporary folder, so all the run's processes share them:

    upper/     what the run wrote, each under its absolute path
    hidden/    a marker for each real path that the run deleted
    own/       a marker for each real file or folder that the run created
    diverged   exists once the run has seen zeros, or has had a change skipped
"""

import errno
import hashlib
import os
import posix  # The functions of `os` as they were before `calls` replaced them.
import re
import stat
import sys
from _io import open as real_open
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from localneuron import settings

_MOST_LINKS = 40
_SYSTEM = ("/proc/", "/sys/", "/dev/")
_SHARED_MEMORY = "/dev/shm"
_CACHES = re.compile(
    r"/(__pycache__|\.pytest_cache|\.cache/(huggingface|torch|torch_extensions|localneuron)"
    r"|torchinductor_[^/]+|neuronxcc-[^/]+\+localneuron)(/|$)"
)
_CACHE_VARIABLES = {
    "HF_HOME": ("hub", "datasets", "modules", "xet"),
    "HF_HUB_CACHE": ("",),
    "HF_DATASETS_CACHE": ("",),
    "TORCH_HOME": ("hub",),
    "XDG_CACHE_HOME": ("huggingface", "torch", "torch_extensions"),
}
_LOG = re.compile(r"\.log(\.\d+)?$")

_PACKAGE = os.path.dirname(settings.__path__[0]) + os.sep
_PLUMBING = tuple(_PACKAGE + part for part in ("files/", "overlay/"))
_BOOKKEEPERS = tuple(
    _PACKAGE + part
    for part in "compiler/ device/ frontends/trial.py host/ libraries/byteps/ observe/ runtime_log.py".split()
)
_RECORDERS_OF_VALUES = tuple(_PACKAGE + part for part in ("observe/snapshots.py", "compiler/workdir.py"))
_STANDARD_LIBRARY = os.path.dirname(re.__path__[0]) + os.sep


def computes_no_values() -> bool:
    return settings.DRY.get() or settings.EXTRACT_GRAPHS_ONLY.get()


def is_bookkeeping() -> bool:
    """Whether the caller is our compiler or runtime, whose caches, dumps and journals are the run's point."""
    frame = sys._getframe(1)
    while frame.f_back:
        file = frame.f_code.co_filename
        is_standard = file.startswith(("<frozen", _STANDARD_LIBRARY)) and "-packages" not in file
        if not is_standard and not file.startswith(_PLUMBING):
            return file.startswith(_BOOKKEEPERS) and not file.startswith(_RECORDERS_OF_VALUES)
        frame = frame.f_back
    return False


def _status(path: str) -> os.stat_result | None:
    try:
        return posix.lstat(path)
    except OSError:
        return None


def _is_folder(found: os.stat_result | None) -> bool:
    return found is not None and stat.S_ISDIR(found.st_mode)


def _make_folders(path: str) -> None:
    if not _status(path):
        _make_folders(os.path.dirname(path))
        with suppress(FileExistsError):
            posix.mkdir(path)


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def _copy(source: str, target: str) -> None:
    if stat.S_ISLNK(posix.lstat(source).st_mode):
        posix.symlink(posix.readlink(source), target)
        return
    with real_open(source, "rb") as old, real_open(target, "wb") as new:
        while block := old.read(2**20):
            new.write(block)
    posix.chmod(target, stat.S_IMODE(posix.stat(source).st_mode))


class Node(NamedTuple):
    """What is at an absolute path that has no links among its folders."""

    path: str
    real: os.stat_result | None  # None also if the run has deleted it.
    upper: os.stat_result | None
    is_hidden: bool  # The run has deleted the real path, or a folder above it.

    @property
    def status(self) -> os.stat_result | None:
        return self.upper or self.real

    @property
    def is_real(self) -> bool:
        """A folder of `upper/` over a real one only holds the changes within it."""
        return self.upper is None or (_is_folder(self.upper) and _is_folder(self.real))


class View:
    def __init__(self, store: str) -> None:
        self.store, self.is_closed = store, False
        self._upper, self._flag, self._has_diverged = f"{store}/upper", f"{store}/diverged", False

    def create(self) -> None:
        for name in ("upper", "hidden", "own"):
            posix.mkdir(f"{self.store}/{name}")

    def is_active(self) -> bool:
        return not self.is_closed and computes_no_values()

    def has_diverged(self) -> bool:
        self._has_diverged = self._has_diverged or posix.access(self._flag, os.F_OK)
        return self._has_diverged

    def diverge(self) -> None:
        if not self._has_diverged:
            with suppress(FileExistsError, FileNotFoundError):
                posix.close(posix.open(self._flag, os.O_CREAT | os.O_EXCL, 0o600))
            self._has_diverged = True

    def _marker(self, kind: str, path: str) -> str:
        return f"{self.store}/{kind}/{hashlib.sha256(os.fsencode(path)).hexdigest()}"

    def _mark(self, kind: str, path: str, note: str = "") -> None:
        with real_open(self._marker(kind, path), "wb") as file:
            file.write(os.fsencode(f"{note}\0{path}"))

    def _note(self, kind: str, path: str) -> str | None:
        if not posix.access(marker := self._marker(kind, path), os.F_OK):
            return None
        with suppress(FileNotFoundError), real_open(marker, "rb") as file:
            return file.read().partition(b"\0")[0].decode()
        return None

    def _marked(self, kind: str) -> Iterator[tuple[str, str]]:
        for name in posix.listdir(f"{self.store}/{kind}"):
            with suppress(FileNotFoundError), real_open(f"{self.store}/{kind}/{name}", "rb") as file:
                note, _, path = os.fsdecode(file.read()).partition("\0")
                yield path, note

    # Reading

    def visible(self, path: str) -> str:
        """The name that the run knows a physical path by."""
        return path.removeprefix(self._upper) or "/"

    def find(self, path: str, follow: bool = True, folder_fd: int | None = None) -> Node:
        if not path:
            raise _error(errno.ENOENT, path)
        if not path.startswith("/"):
            start = posix.getcwd() if folder_fd is None else posix.readlink(f"/proc/self/fd/{folder_fd}")
            path = f"{start}/{path}"
        pending, trail, links = self.visible(path).split("/")[::-1], [self._node("", False)], 0
        while pending:
            name = pending.pop()
            if name in ("", ".", ".."):
                trail = trail[:-1] if name == ".." and len(trail) > 1 else trail
                continue
            node = self._node(f"{trail[-1].path}/{name}", trail[-1].is_hidden)
            is_link = node.status is not None and stat.S_ISLNK(node.status.st_mode)
            if is_link and (follow or pending) and not node.path.startswith(_SYSTEM):
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, path)
                destination = self.visible(posix.readlink(self.physical(node)))
                trail = trail[:1] if destination.startswith("/") else trail
                pending += destination.split("/")[::-1]
            else:
                trail.append(node)
        return trail[-1] if len(trail) > 1 else Node("/", posix.lstat("/"), None, False)

    def _node(self, path: str, is_hidden: bool) -> Node:
        is_hidden = is_hidden or posix.access(self._marker("hidden", path), os.F_OK)
        return Node(path, None if is_hidden else _status(path or "/"), _status(self._upper + path), is_hidden)

    def physical(self, node: Node, prefers_changes: bool = False) -> str:
        """Where to read it. With `prefers_changes`, a changed folder is read without its real files."""
        is_real = node.is_real and not node.is_hidden and not (prefers_changes and node.upper)
        return node.path if is_real else self._upper + node.path

    def children(self, folder: Node) -> dict[str, Node]:
        if not _is_folder(folder.status):
            raise _error(errno.ENOTDIR if folder.status else errno.ENOENT, folder.path)
        names = posix.listdir(folder.path) if _is_folder(folder.real) else []
        names += posix.listdir(self._upper + folder.path) if folder.upper else []
        nodes = {name: self._node(os.path.join(folder.path, name), folder.is_hidden) for name in names}
        return {name: node for name, node in nodes.items() if node.status}

    # Writing

    def _is_exempt(self, node: Node) -> bool:
        """Whether it is no file of the user's: a device, a cache of downloads, or a temporary file."""
        path, kind = node.path, stat.S_IFMT(node.status.st_mode) if node.status else stat.S_IFREG
        if kind not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK) or path.startswith(self.store + "/"):
            return True
        if path.startswith(_SYSTEM) and not path.startswith(_SHARED_MEMORY + "/"):
            return True
        caches = [path[: match.end()] for match in _CACHES.finditer(path)] + [
            self.find(os.path.join(os.path.expanduser(folder), part)).path + "/"
            for name, parts in _CACHE_VARIABLES.items()
            if (folder := os.environ.get(name))
            for part in parts
        ]
        if any(f"{path}/".startswith(x) and not f"{posix.getcwd()}/".startswith(x) for x in caches):
            return True
        while path != "/":
            if self._note("own", path) == "temporary":
                return True
            path = os.path.dirname(path)
        return False

    def _is_own(self, node: Node) -> bool:
        return node.upper is None and not node.is_hidden and self._note("own", node.path) is not None

    def may_change(self, node: Node) -> bool:
        """Whether a real file is the run's to change."""
        return self._is_own(node) or self._is_exempt(node)

    def _parent(self, node: Node) -> Node:
        parent = self.find(os.path.dirname(node.path))
        if not _is_folder(parent.status):
            raise _error(errno.ENOTDIR if parent.status else errno.ENOENT, node.path)
        return parent

    def _in_upper(self, node: Node) -> str:
        self.diverge()
        _make_folders(os.path.dirname(self._upper + node.path))
        return self._upper + node.path

    def for_writing(self, node: Node, keeps_content: bool = False, role: str = "") -> str:
        """Where to create or change it. `role` is "log", "temporary" or nothing."""
        parent = self._parent(node)
        if node.is_real and not node.is_hidden and self._is_exempt(node):
            _make_folders(parent.path)
            return node.path
        if _is_folder(node.status):
            return self.physical(node)
        if not node.status and not node.is_hidden and parent.is_real:
            role = role or ("log" if _LOG.search(node.path) else "")
            if role or not self.has_diverged():
                self._mark("own", node.path, role)
                return node.path
        if self._is_own(node) and (self._note("own", node.path) or not self.has_diverged()):
            return node.path
        target = self._in_upper(node)
        if node.real and not node.upper:
            if keeps_content:
                _copy(node.path, target)
            else:
                posix.close(posix.open(target, os.O_CREAT, stat.S_IMODE(node.real.st_mode)))
        return target

    def for_writing_folder(self, node: Node) -> str:
        """Where native code may create a folder, with its parents, and fill it."""
        is_new = not node.status and not self.has_diverged()
        return node.path if is_new or self._is_exempt(node) else self._in_upper(node)

    def make_real_folder(self, path: str) -> None:
        """For a shell, whose redirections do not see the overlay."""
        if not _status(path):
            self.make_real_folder(os.path.dirname(path))
            self._mark("own", path)
            _make_folders(path)

    def remove(self, node: Node, as_folder: bool) -> None:
        if not node.status:
            raise _error(errno.ENOENT, node.path)
        if _is_folder(node.status) != as_folder:
            raise _error(errno.ENOTDIR if as_folder else errno.EISDIR, node.path)
        if as_folder and self.children(node):
            raise _error(errno.ENOTEMPTY, node.path)
        delete = posix.rmdir if as_folder else posix.unlink
        if node.upper:
            delete(self._upper + node.path)
        if not node.real:
            return
        is_own = self._note("own", node.path) is not None
        # A folder of the run's may still hold files that another program has put there.
        if (is_own or self._is_exempt(node)) and not (as_folder and posix.listdir(node.path)):
            delete(node.path)
            if is_own:
                posix.unlink(self._marker("own", node.path))
        else:
            self._in_upper(node)
            self._mark("hidden", node.path)

    def _tree(self, node: Node) -> Iterator[Node]:
        yield node
        for child in self.children(node).values() if _is_folder(node.status) else ():
            yield from self._tree(child)

    def rename(self, source: Node, target: Node) -> None:
        if not source.status:
            raise _error(errno.ENOENT, source.path)
        if source.path == target.path:
            return
        if target.path.startswith(source.path + "/"):
            raise _error(errno.EINVAL, target.path)
        parent = self._parent(target)
        if _is_folder(source.status) and target.status and not _is_folder(target.status):
            raise _error(errno.ENOTDIR, target.path)
        if _is_folder(target.status):
            self.remove(target, _is_folder(source.status))
            target = self.find(target.path, follow=False)
        is_free = target.is_real and not target.is_hidden and parent.is_real
        is_new = not target.status or self._is_own(target)
        if is_free and (self._is_exempt(target) or (is_new and not self.has_diverged())):
            moved = list(self._tree(source))
            if all(each.upper is None and self.may_change(each) for each in moved):
                posix.replace(source.path, target.path)
                for each in moved:
                    with suppress(FileNotFoundError):
                        posix.unlink(self._marker("own", each.path))
                    if not self._is_exempt(target):
                        self._mark("own", target.path + each.path.removeprefix(source.path))
                return
        if is_free and not _is_folder(source.status) and self._is_exempt(target):
            with suppress(FileNotFoundError):
                posix.unlink(target.path)
            _copy(self.physical(source), target.path)
            self.remove(source, as_folder=False)
            return
        self._move_into_upper(source, target)

    def _move_into_upper(self, source: Node, target: Node) -> None:
        place = self._in_upper(target)
        if source.upper and not source.real:
            posix.replace(self._upper + source.path, place)
            return
        if _is_folder(source.status):
            posix.mkdir(place)
            for name, child in self.children(source).items():
                self._move_into_upper(child, self.find(f"{target.path}/{name}", follow=False))
        else:
            with suppress(FileNotFoundError):
                posix.unlink(place)
            _copy(self.physical(source), place)
        self.remove(self.find(source.path, follow=False), _is_folder(source.status))

    def link(self, source: Node, target: Node) -> None:
        """A copy stands in for a hard link, through which a write would reach the real file."""
        if target.status or not source.status:
            raise _error(errno.EEXIST, target.path) if target.status else _error(errno.ENOENT, source.path)
        _copy(self.physical(source), self.for_writing(target))

    # The end

    def finish(self) -> list[tuple[str, str]]:
        """Remove the run's own files that may hold zeros. Gives each path whose change is dropped."""
        if not (flag := _status(self._flag)):
            return []
        skipped = dict(self._changes(""))
        for path, _ in self._marked("hidden"):
            if _status(path) and not _status(self._marker("hidden", os.path.dirname(path))):
                skipped.setdefault(path, "deleted")
        for path, role in sorted(self._marked("own"), reverse=True):
            if role or not (found := _status(path)):
                continue
            with suppress(OSError):
                # A file that was opened before the first zeros may have been filled after them.
                if stat.S_ISREG(found.st_mode) and found.st_mtime_ns >= flag.st_mtime_ns:
                    posix.unlink(path)
                    skipped[path] = "written"
                # An empty checkpoint-10 would stop a run that resumes from the newest folder.
                elif _is_folder(found) and any(each.startswith(path + "/") for each in skipped):
                    posix.rmdir(path)
        return sorted(skipped.items(), key=lambda item: (item[1] == "written", item[0]))

    def _changes(self, folder: str) -> Iterator[tuple[str, str]]:
        for path in (f"{folder}/{name}" for name in posix.listdir(self._upper + folder)):
            if not _is_folder(_status(self._upper + path)):
                yield path, "replaced" if _status(path) else "written"
            elif _is_folder(_status(path)):
                yield from self._changes(path)
            elif posix.listdir(self._upper + path):
                yield path + "/", "written"
