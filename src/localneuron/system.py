"""The calls that differ between Linux and macOS, in one form for both."""

import ctypes
import fcntl
import mmap
import os
import posix
import signal
import struct
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

IS_LINUX = sys.platform == "linux"

_MAP_NORESERVE = 0x4000  # Python names it only from 3.13. macOS never reserves.
_SI_KERNEL = 0x80
_PATH_MAX = 1024  # Of macOS.


def cpus() -> set[int]:
    """Return the CPUs that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def pin(chosen: Collection[int], thread: int = 0) -> None:
    """Keep a thread, by default the calling one, on these CPUs. macOS decides that alone."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(thread, chosen)


def threads() -> list[int]:
    """List this process's threads, as `pin` takes them."""
    import psutil  # Few processes need it, and every one imports this module.

    return [thread.id for thread in psutil.Process().threads()]


def process_control(option: int, value: int) -> None:
    """Set one of Linux's `prctl` options, which only tighten the clean-up of processes."""
    if IS_LINUX:
        ctypes.CDLL(None).prctl(option, value)


def is_in_foreground() -> bool:
    """Whether a Ctrl-C in the terminal reaches this process, and so its children."""
    with suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def next_signal(blocked: Collection[int]) -> tuple[int, bool] | None:
    """Wait briefly for a signal or a child's end. Return the signal, and whether the terminal sent it."""
    if hasattr(signal, "sigtimedwait"):
        found = signal.sigtimedwait([*blocked, signal.SIGCHLD], 0.2)
        if found is None or found.si_signo == signal.SIGCHLD:
            return None
        return found.si_signo, found.si_code == _SI_KERNEL
    if pending := signal.sigpending().intersection(blocked):  # macOS does not name the sender.
        return signal.sigwait(pending), is_in_foreground()
    time.sleep(0.02)
    return None


def initial_environment(pid: int) -> dict[str, str]:
    """Return the variables that a process started with, or none if it has ended or is another user's."""
    import psutil

    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).environ()
    return {}


def other_environments() -> Iterator[dict[str, str]]:
    """Yield the initial variables of every other process."""
    import psutil

    return (initial_environment(pid) for pid in psutil.pids() if pid != os.getpid())


def path_of(fd: int) -> str:
    """Return the path of an open file or folder."""
    if hasattr(fcntl, "F_GETPATH"):
        return os.fsdecode(fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(_PATH_MAX)).partition(b"\0")[0])
    return posix.readlink(f"/proc/self/fd/{fd}")  # An overlay replaces `os.readlink`, and calls this.


def extend(fd: int, size: int) -> None:
    """Fill a file with zeros up to `size`, so that a full disk is an error now and not a SIGBUS later."""
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_APPEND)  # Another process may have grown and used it since.
    try:
        while (missing := size - os.fstat(fd).st_size) > 0:
            os.write(fd, bytes(missing))
    finally:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)


class SharedFile:
    """A scratch file that this user's other processes can open at `path`. On Linux it is only in memory."""

    def __init__(self, name: str) -> None:
        self._is_named = not hasattr(os, "memfd_create")
        if self._is_named:
            self.fd, self.path = tempfile.mkstemp(prefix=f"tmp-{name}-")
        else:
            self.fd = os.memfd_create(name)
            self.path = f"/proc/{os.getpid()}/fd/{self.fd}"

    def close(self) -> None:
        os.close(self.fd)
        if self._is_named:
            os.unlink(self.path)


def zero_pages(size: int) -> mmap.mmap:
    """Map zeros that take no memory until they are written, however many they are."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE * IS_LINUX)


def lock_holder(fd: int, offset: int) -> int | None:
    """Return the other process that has a record lock on a byte, or 0 if it is in another PID namespace."""
    fields = {"type": fcntl.F_WRLCK, "whence": os.SEEK_SET, "start": offset, "len": 1, "pid": 0}
    layout, names = ("hhqqi4x", fields) if IS_LINUX else ("qqihh", ("start", "len", "pid", "type", "whence"))
    answer = fcntl.fcntl(fd, fcntl.F_GETLK, struct.pack(layout, *(fields[name] for name in names)))
    found = dict(zip(names, struct.unpack(layout, answer), strict=True))
    return None if found["type"] == fcntl.F_UNLCK else max(found["pid"], 0)


def release_freed_memory() -> None:
    """Give back what the C library keeps for reuse. Only glibc can be asked to."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
