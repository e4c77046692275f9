"""The Python overlay's file system: the real one, with the changes in a `Store` on top.

Until the run diverges, its new files are real ones, so that programs other than Python see them too.
"""

import errno
import os
import posix  # The functions of `os` as they were before `calls` replaced them.
import stat
import tempfile
from _io import open as real_open
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from localneuron import system
from localneuron.overlay.store import (
    IPC_OBJECT,
    Mark,
    Store,
    ancestry,
    is_folder,
    is_system,
    is_temporary,
    status_of,
)

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_MOST_LINKS = 40


def _make_folders(path: str) -> None:
    if not status_of(path):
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
    """The real entry and the overlay's entry at an absolute path that has no links among its folders."""

    path: str
    real: os.stat_result | None  # None also if the run has deleted it.
    upper: os.stat_result | None
    is_hidden: bool  # The run has deleted the real path, or a folder above it.

    @property
    def status(self) -> os.stat_result | None:
        return self.upper or self.real

    @property
    def is_real(self) -> bool:
        """Whether to read the real entry. An upper folder over a real one holds only the changes in it."""
        return self.upper is None or (is_folder(self.upper) and is_folder(self.real))


class View:
    """Resolves paths in the overlay, and decides whether each change goes to it or to the disk."""

    def __init__(self, store: Store) -> None:
        self.store, self._upper = store, store.upper

    # Reading

    def visible(self, path: str) -> str:
        """The name that the run knows a physical path by."""
        return path.removeprefix(self._upper) or "/"

    def find(self, path: str, follow: bool = True, folder_fd: int | None = None) -> Node:
        if not path:
            raise _error(errno.ENOENT, path)
        if not path.startswith("/"):
            start = posix.getcwd() if folder_fd is None else system.path_of(folder_fd)
            path = f"{start}/{path}"
        pending, trail, links = self.visible(path).split("/")[::-1], [self._node("", False)], 0
        while pending:
            name = pending.pop()
            if name in ("", ".", ".."):
                trail = trail[:-1] if name == ".." and len(trail) > 1 else trail
                continue
            node = self._node(f"{trail[-1].path}/{name}", trail[-1].is_hidden)
            is_link = node.status is not None and stat.S_ISLNK(node.status.st_mode)
            if is_link and (follow or pending) and not is_system(node.path):
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, path)
                destination = self.visible(posix.readlink(self.physical(node)))
                trail = trail[:1] if destination.startswith("/") else trail
                pending += destination.split("/")[::-1]
            else:
                trail.append(node)
        return trail[-1] if len(trail) > 1 else Node("/", posix.lstat("/"), None, False)

    def _node(self, path: str, is_hidden: bool) -> Node:
        is_hidden = is_hidden or self.store.has_mark(Mark.DELETED, path)
        return Node(
            path, None if is_hidden else status_of(path or "/"), status_of(self._upper + path), is_hidden
        )

    def physical(self, node: Node, prefers_changes: bool = False) -> str:
        """Where to read it. With `prefers_changes`, a changed folder is read without its real files."""
        is_real = node.is_real and not node.is_hidden and not (prefers_changes and node.upper)
        return node.path if is_real else self._upper + node.path

    def children(self, folder: Node) -> dict[str, Node]:
        if not is_folder(folder.status):
            raise _error(errno.ENOTDIR if folder.status else errno.ENOENT, folder.path)
        names = posix.listdir(folder.path) if is_folder(folder.real) else []
        names += posix.listdir(self._upper + folder.path) if folder.upper else []
        nodes = {name: self._node(os.path.join(folder.path, name), folder.is_hidden) for name in names}
        return {name: node for name, node in nodes.items() if node.status}

    # Writing

    def is_special(self, node: Node) -> bool:
        """Whether it is a device, a pipe, a socket, shared memory or one of the kernel's files."""
        kind = stat.S_IFMT(node.status.st_mode) if node.status else stat.S_IFREG
        is_ipc = kind == stat.S_IFREG and IPC_OBJECT.match(node.path) is not None
        return is_ipc or is_system(node.path) or kind not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)

    def is_exempt(self, node: Node) -> bool:
        """Whether it is no file of the user's, so that the run changes the real one."""
        notes = (self.store.note(Mark.CREATED, each) for each in ancestry(node.path))
        return self.is_special(node) or self.store.is_exempt(node.path) or "temporary" in notes

    def role(self, node: Node, mode: int) -> str:
        """Why a new file or folder stays real after the first zeros: "temporary", "log" or nothing."""
        folder = self.find(tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp").path
        if is_temporary(node.path, mode, folder):  # Compilers and sockets need these to be real.
            return "temporary"
        return "log" if stat.S_ISREG(mode) and self.store.is_log(node.path) else ""

    def _is_own(self, node: Node) -> bool:
        return node.upper is None and not node.is_hidden and self.store.has_mark(Mark.CREATED, node.path)

    def may_change(self, node: Node) -> bool:
        """Whether a real file is the run's to change."""
        return self._is_own(node) or self.is_exempt(node)

    def _parent(self, node: Node) -> Node:
        parent = self.find(os.path.dirname(node.path))
        if not is_folder(parent.status):
            raise _error(errno.ENOTDIR if parent.status else errno.ENOENT, node.path)
        return parent

    def _in_upper(self, node: Node) -> str:
        self.store.diverge()
        _make_folders(os.path.dirname(self._upper + node.path))
        return self._upper + node.path

    def for_writing(self, node: Node, keeps_content: bool = False, mode: int = stat.S_IFREG) -> str:
        """Where to create or change it. `mode` has the type and permissions of a new one."""
        parent = self._parent(node)
        if node.is_real and not node.is_hidden and self.is_exempt(node):
            _make_folders(parent.path)
            return node.path
        if is_folder(node.status):
            return self.physical(node)
        if not node.status and not node.is_hidden and parent.is_real:
            role = self.role(node, mode)
            if role or not self.store.has_diverged():
                self.store.mark(Mark.CREATED, node.path, role)
                return node.path
        if self._is_own(node) and (self.store.note(Mark.CREATED, node.path) or not self.store.has_diverged()):
            return node.path
        target = self._in_upper(node)
        if node.real and not node.upper:
            if keeps_content:
                _copy(node.path, target)
            else:
                posix.close(posix.open(target, os.O_CREAT, stat.S_IMODE(node.real.st_mode)))
        return target

    def for_opening(self, path: str, flags: int, mode: int, folder_fd: int | None = None) -> str:
        """Where to open it for writing, with the flags and mode of `os.open`."""
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        node = self.find(path, not (is_exclusive or flags & os.O_NOFOLLOW), folder_fd)
        is_link = node.status and stat.S_ISLNK(node.status.st_mode)
        will_fail = (is_exclusive or is_link) if node.status else not flags & os.O_CREAT
        if will_fail:
            return self.physical(node)
        return self.for_writing(node, not flags & os.O_TRUNC, stat.S_IFREG | mode)

    def for_creating(self, path: str, mode: int, folder_fd: int | None = None) -> str:
        """Where to make a new folder or link."""
        if (node := self.find(path.rstrip("/") or "/", False, folder_fd)).status:
            raise _error(errno.EEXIST, node.path)
        return self.for_writing(node, mode=mode)

    def for_writing_folder(self, node: Node) -> str:
        """Where native code may create a folder, with its parents, and fill it."""
        is_new = not node.status and not self.store.has_diverged()
        return node.path if is_new or self.is_exempt(node) else self._in_upper(node)

    def make_real_folder(self, path: str) -> None:
        """Create a folder that programs other than Python can see too."""
        if not status_of(path):
            self.make_real_folder(os.path.dirname(path))
            self.store.mark(Mark.CREATED, path)
            _make_folders(path)

    def remove(self, node: Node, as_folder: bool) -> None:
        if not node.status:
            raise _error(errno.ENOENT, node.path)
        if is_folder(node.status) != as_folder:
            raise _error(errno.ENOTDIR if as_folder else errno.EISDIR, node.path)
        if as_folder and self.children(node):
            raise _error(errno.ENOTEMPTY, node.path)
        delete = posix.rmdir if as_folder else posix.unlink
        if node.upper:
            delete(self._upper + node.path)
        if not node.real:
            return
        is_own = self.store.has_mark(Mark.CREATED, node.path)
        # A folder of the run's may still hold files that another program has put there.
        if (is_own or self.is_exempt(node)) and not (as_folder and posix.listdir(node.path)):
            delete(node.path)
            self.store.unmark(Mark.CREATED, node.path)
        else:
            self._in_upper(node)
            self.store.mark(Mark.DELETED, node.path)

    def _tree(self, node: Node) -> Iterator[Node]:
        yield node
        for child in self.children(node).values() if is_folder(node.status) else ():
            yield from self._tree(child)

    def rename(self, source: Node, target: Node) -> None:
        if not source.status:
            raise _error(errno.ENOENT, source.path)
        if source.path == target.path:
            return
        if target.path.startswith(source.path + "/"):
            raise _error(errno.EINVAL, target.path)
        parent = self._parent(target)
        if is_folder(source.status) and target.status and not is_folder(target.status):
            raise _error(errno.ENOTDIR, target.path)
        if is_folder(target.status):
            self.remove(target, is_folder(source.status))
            target = self.find(target.path, follow=False)
        is_free = target.is_real and not target.is_hidden and parent.is_real
        is_new = not target.status or self._is_own(target)
        if is_free and (self.is_exempt(target) or (is_new and not self.store.has_diverged())):
            moved = list(self._tree(source))
            if all(each.upper is None and self.may_change(each) for each in moved):
                posix.replace(source.path, target.path)
                for each in moved:
                    self.store.unmark(Mark.CREATED, each.path)
                    if not self.is_exempt(target):
                        self.store.mark(Mark.CREATED, target.path + each.path.removeprefix(source.path))
                return
        if is_free and not is_folder(source.status) and self.is_exempt(target):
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
        if is_folder(source.status):
            posix.mkdir(place)
            for name, child in self.children(source).items():
                self._move_into_upper(child, self.find(f"{target.path}/{name}", follow=False))
        else:
            with suppress(FileNotFoundError):
                posix.unlink(place)
            _copy(self.physical(source), place)
        self.remove(self.find(source.path, follow=False), is_folder(source.status))

    def link(self, source: Node, target: Node) -> None:
        """Make a copy in place of a hard link, through which a write would reach the real file."""
        if target.status or not source.status:
            raise _error(errno.EEXIST, target.path) if target.status else _error(errno.ENOENT, source.path)
        _copy(self.physical(source), self.for_writing(target))
