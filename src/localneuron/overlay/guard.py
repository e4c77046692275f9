"""Send the file changes of any program through a `View`, on a host that has no user namespaces.

A seccomp filter stops each system call that would change a file, and a thread of the launching process
decides it. That needs no privilege, and works in a default container. If that process is gone, such calls
fail, so a real file is never changed. Reads are not stopped: only Python sees the overlay's files.
"""

import ctypes
import errno
import os
import platform
import posix
import re
import select
import socket
import stat
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from localneuron.overlay.namespace import has_linux_files, libc
from localneuron.overlay.store import Mark, Store, is_within, status_of
from localneuron.overlay.view import WRITING, Node, View

# A call's action, its numbers on x86-64 and AArch64, and its arguments: `d` is a folder's descriptor,
# `p` a path, `s` another string and `n` a number.
_CALLS = [
    ("open", 2, None, "pnn"),
    ("open", 257, 56, "dpnn"),
    ("create", 85, None, "pn"),
    ("truncate", 76, 45, "pn"),
    ("unlink", 87, None, "p"),
    ("unlink", 263, 35, "dpn"),
    ("rmdir", 84, None, "p"),
    ("rename", 82, None, "pp"),
    ("rename", 264, 38, "dpdp"),
    ("rename", 316, 276, "dpdpn"),
    ("mkdir", 83, None, "pn"),
    ("mkdir", 258, 34, "dpn"),
    ("link", 86, None, "pp"),
    ("link", 265, 37, "dpdp"),
    ("symlink", 88, None, "sp"),
    ("symlink", 266, 36, "sdp"),
]
# The column of its numbers above, its audit architecture and the number of `seccomp`.
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}
_UNSUPPORTED = (425, 437)  # io_uring_setup and openat2 would get round the filter. Their users fall back.

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _REFUSE = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _NEW_LISTENER, _CONTINUE = 38, 1, 8, 1
_RECEIVE, _SEND, _ADD_FD = 0xC0502100, 0xC0182101, 0x40182103
_AT_FDCWD, _AT_REMOVEDIR, _RENAME_NOREPLACE, _PATH_MAX = -100, 0x200, 1, 4096


def _calls() -> dict[int, tuple[str, str]]:
    column = _MACHINES[platform.machine()][0]
    return {number: (name, kinds) for name, *numbers, kinds in _CALLS if (number := numbers[column])}


def _filter(architecture: int) -> Iterator[tuple[int, int, int, int]]:
    """Classic BPF: an operation, how far to jump if true and if false, and an operand."""
    yield from [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), (_RETURN, 0, 0, _REFUSE), (_LOAD, 0, 0, 0)]
    for number in _UNSUPPORTED:
        yield from [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _REFUSE)]
    for number, (name, kinds) in _calls().items():
        if name == "open":
            flags = 16 + 8 * kinds.index("n")
            yield from [(_IF_EQUAL, 0, 4, number), (_LOAD, 0, 0, flags), (_IF_ANY_BIT, 0, 1, WRITING)]
            yield from [(_RETURN, 0, 0, _NOTIFY), (_RETURN, 0, 0, _ALLOW)]
        else:
            yield from [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _NOTIFY)]
    yield _RETURN, 0, 0, _ALLOW


@contextmanager
def _address(store: Store) -> Iterator[str]:
    """The socket's path, which may have at most 107 bytes however long the store's is."""
    fd = posix.open(store.folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/guard"
    finally:
        posix.close(fd)


def _is_possible() -> bool:
    is_new_enough = [*map(int, re.findall(r"\d+", platform.release()))] >= [5, 9]
    return has_linux_files() and is_new_enough and platform.machine() in _MACHINES


def enter(store: Store) -> bool:
    """Put this process and its children under the store's guard. False if this kernel cannot."""
    if not _is_possible():
        return False
    _, architecture, seccomp = _MACHINES[platform.machine()]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in _filter(architecture)))
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    with socket.socket(socket.AF_UNIX) as channel, _address(store) as address:
        try:
            channel.connect(address)
            libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
            listener = libc("syscall", seccomp, _SET_MODE_FILTER, _NEW_LISTENER, program)
        except OSError:
            return False
        socket.send_fds(channel, [b"1"], [listener])
    posix.close(listener)
    return True


class _Request:
    """One stopped system call. An action returns the call's result, or None to let the kernel run it."""

    def __init__(self, view: View, listener: int, notice: bytes) -> None:
        self._view, self._store, self._listener = view, view.store, listener
        self._id, self._thread, _, self._number, _, _, *self._words = struct.unpack("QIIiIQ6Q", notice)

    def answer(self) -> None:
        result: int | None
        try:
            name, kinds = _calls()[self._number]
            result, code = getattr(self, f"_{name}")(*self._arguments(kinds)), 0
        except Exception as error:  # Whatever went wrong, the call must neither hang nor go through.
            result, code = 0, getattr(error, "errno", None) or errno.EIO
        response = struct.pack("QqiI", self._id, result or 0, -code, _CONTINUE * (result is None))
        libc("ioctl", self._listener, _SEND, response)

    def _string(self, address: int) -> str:
        fd = posix.open(f"/proc/{self._thread}/mem", os.O_RDONLY)
        try:
            return os.fsdecode(posix.pread(fd, _PATH_MAX, address).partition(b"\0")[0])
        finally:
            posix.close(fd)

    def _arguments(self, kinds: str) -> Iterator[str | int]:
        folder = _AT_FDCWD
        for kind, word in zip(kinds, self._words, strict=False):
            if kind == "d":
                folder = ctypes.c_int(word).value
            elif kind == "n":
                yield word
            elif (text := self._string(word)).startswith("/") or kind == "s" or not text:
                yield text
            else:
                start = "cwd" if folder == _AT_FDCWD else f"fd/{folder}"
                yield f"{posix.readlink(f'/proc/{self._thread}/{start}')}/{text}"

    def _is_direct(self, *paths: str) -> bool:
        """Whether the paths are in the store, where the Python overlay has sent the call already."""
        return all(is_within(path, self._store.folder) and self._stays_in_store(path) for path in paths)

    def _stays_in_store(self, path: str) -> bool:
        """A link that the run has made may lead out of the store again."""
        fd = posix.open(os.path.dirname(path.rstrip("/")), os.O_PATH)
        try:
            return is_within(posix.readlink(f"/proc/self/fd/{fd}"), self._store.folder)
        finally:
            posix.close(fd)

    def _find(self, path: str) -> Node:
        return self._view.find(path.rstrip("/") or path, follow=False)

    def _open(self, path: str, flags: int, mode: int) -> int | None:
        is_link = (found := status_of(path)) is not None and stat.S_ISLNK(found.st_mode)
        if flags & os.O_TMPFILE == os.O_TMPFILE or (self._is_direct(path) and not is_link):
            return None
        place = self._view.for_opening(path, flags, mode)
        if self._view.is_special(self._find(place)) and not self._is_direct(place):
            return None  # A pipe would block this thread, and /dev/stdout is another file here.
        if place == os.path.normpath(path):
            return None
        fd = posix.open(place, ctypes.c_int(flags).value, mode & 0o7777)
        try:
            request = struct.pack("QIIII", self._id, 0, fd, 0, flags & os.O_CLOEXEC)
            return libc("ioctl", self._listener, _ADD_FD, request)
        finally:
            posix.close(fd)

    def _create(self, path: str, mode: int) -> int | None:
        return self._open(path, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, mode)

    def _truncate(self, path: str, length: int) -> int:
        posix.truncate(self._view.for_opening(path, os.O_WRONLY, 0), length)
        return 0

    def _unlink(self, path: str, flags: int = 0) -> int | None:
        if self._is_direct(path):
            return None
        self._view.remove(self._find(path), as_folder=bool(flags & _AT_REMOVEDIR))
        return 0

    def _rmdir(self, path: str) -> int | None:
        return self._unlink(path, _AT_REMOVEDIR)

    def _rename(self, source: str, target: str, flags: int = 0) -> int | None:
        if self._is_direct(source, target):
            return None
        if flags & ~_RENAME_NOREPLACE or (flags and self._find(target).status):
            raise OSError(errno.EEXIST if flags == _RENAME_NOREPLACE else errno.EINVAL, target)
        self._view.rename(self._find(source), self._find(target))
        return 0

    def _mkdir(self, path: str, mode: int) -> int | None:
        if self._is_direct(path):
            return None
        node = self._find(path)
        if status_of(node.path) or not status_of(os.path.dirname(node.path)):
            posix.mkdir(self._view.for_creating(path, stat.S_IFDIR | mode), mode)
            return 0
        # The program cannot see the overlay, so the folder is real. It is removed if it stays empty.
        if not self._store.has_mark(Mark.CREATED, node.path):
            self._store.mark(Mark.CREATED, node.path, self._view.role(node, stat.S_IFDIR | mode))
        return None

    def _link(self, source: str, target: str) -> int | None:
        nodes = self._find(source), self._find(target)
        if all(node.is_real and not node.is_hidden and self._view.is_exempt(node) for node in nodes):
            return None
        self._view.link(*nodes)
        return 0

    def _symlink(self, destination: str, path: str) -> int | None:
        if self._is_direct(path):
            return None
        posix.symlink(destination, self._view.for_creating(path, stat.S_IFLNK))
        return 0


def _answer_all(view: View, listener: int) -> None:
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    while poller.poll()[0][1] & select.POLLIN:  # Else the last process under this filter has ended.
        with suppress(OSError):  # The caller was killed or interrupted meanwhile.
            libc("ioctl", listener, _RECEIVE, notice := ctypes.create_string_buffer(80))
            _Request(view, listener, notice.raw).answer()
    posix.close(listener)


def serve(store: Store) -> None:
    """Decide the calls of each process that enters the guard, for as long as this process lives."""
    if not _is_possible():
        return
    server, view = socket.socket(socket.AF_UNIX), View(store)
    with _address(store) as address:
        server.bind(address)
    server.listen()

    def accept() -> None:
        while True:
            with server.accept()[0] as channel:
                for listener in socket.recv_fds(channel, 1, 1)[1]:
                    os.set_inheritable(listener, False)
                    threading.Thread(target=_answer_all, args=(view, listener), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
