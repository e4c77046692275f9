"""With this folder on `PYTHONPATH`, every Python process lacks what macOS lacks, and has what it has instead.

psutil still sees Linux, since being portable is its job.
"""

import fcntl
import mmap
import os
import posix
import select
import selectors
import shutil
import signal
import socket
import struct
import sys
import tempfile

import psutil  # noqa: F401  (It looks for Linux's names as it is imported.)

from localneuron import system

LINUX_ONLY = {
    os: "O_PATH O_TMPFILE eventfd fdatasync getxattr listxattr memfd_create pidfd_open pipe2 posix_fadvise "
    "posix_fallocate removexattr sched_getaffinity sched_setaffinity setns setxattr unshare",
    mmap: "MADV_HUGEPAGE MAP_POPULATE",
    select: "epoll",
    signal: "sigtimedwait sigwaitinfo",
    socket: "MSG_NOSIGNAL SO_PEERCRED TCP_KEEPIDLE TCP_USER_TIMEOUT",
}
LINUX_FUNCTIONS = {"malloc_trim", "mallopt", "mount", "prctl", "setns", "unshare"}
GET_PATH = 50

real_fcntl, real_isdir, real_readlink = fcntl.fcntl, os.path.isdir, posix.readlink


def is_hidden(path):
    """Whether localneuron is looking at one of Linux's own files."""
    if not str(path).startswith(("/proc", "/sys/")):
        return False
    frame, packages = sys._getframe(), set()
    while frame := frame.f_back:
        packages.add(str(frame.f_globals.get("__name__")).partition(".")[0])
    return "localneuron" in packages and "psutil" not in packages


def audit(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and is_hidden(arguments[0]):
        raise FileNotFoundError(2, "No such file or directory", arguments[0])
    if event == "ctypes.dlsym" and arguments[1] in LINUX_FUNCTIONS:
        raise AttributeError(f"dlsym: symbol not found: {arguments[1]}")


def darwin_fcntl(fd, request, argument=0):
    if request == GET_PATH:
        return os.fsencode(real_readlink(f"/proc/self/fd/{fd}")).ljust(len(argument), b"\0")
    if request != fcntl.F_GETLK:
        return real_fcntl(fd, request, argument)
    start, length, pid, kind, whence = struct.unpack("qqihh", argument)
    answer = real_fcntl(fd, request, struct.pack("hhqqi4x", kind, whence, start, length, pid))
    kind, whence, start, length, pid = struct.unpack("hhqqi4x", answer)
    return struct.pack("qqihh", start, length, pid, kind, whence)


# These chose their calls as they were imported.
shutil._copyxattr, tempfile._O_TMPFILE_WORKS = lambda *args, **kwargs: None, False
for module, names in LINUX_ONLY.items():
    for name in names.split():
        vars(module).pop(name, None)
selectors.DefaultSelector = selectors.PollSelector
fcntl.fcntl, fcntl.F_GETPATH = darwin_fcntl, GET_PATH
os.path.isdir = lambda path: not is_hidden(path) and real_isdir(path)
system.IS_LINUX = False
sys.addaudithook(audit)
