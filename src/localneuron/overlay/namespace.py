"""Put this process on the kernel's overlayfs, in its own user and mount namespace. It needs no privilege.

Every program then sees the same files, and none can change a real one. The kernel refuses to overlay a folder
that has mounts within it. So we build a new root: such a folder is rebuilt entry by entry, and every other
folder gets an overlay. All their upper layers form one tree, which is the store's `upper/`.
"""

import ctypes
import os
import re
import stat
import struct
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from localneuron import settings
from localneuron.overlay.store import IPC_OBJECT, SHARED_MEMORY, Store, ancestry, is_system, is_within

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_MOVE, _MS_REC, _MS_PRIVATE = 0x1000, 0x2000, 0x4000, 0x40000
_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1

_libc = ctypes.CDLL(None, use_errno=True)


def libc(name: str, *args: int | str | bytes | ctypes.Array[ctypes.c_char] | None) -> int:
    """Call a function of the C library, and raise OSError if it fails."""
    encoded = (os.fsencode(arg) if isinstance(arg, str) else arg for arg in args)
    result = getattr(_libc, name)(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in encoded))
    if result < 0:
        raise OSError(code := ctypes.get_errno(), f"{name}: {os.strerror(code)}")
    return result


def has_linux_files() -> bool:
    """Whether this host has `/proc` and `O_PATH`, which both of the kernel's protections work through."""
    return hasattr(os, "O_PATH") and os.path.isdir("/proc/self/fd")


def _mounts() -> dict[str, tuple[str, bool]]:
    """Each mount point's file system type, and whether it is read-only."""
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        mount, system = (part.split() for part in line.split(b" - ", 1))
        path = re.sub(rb"\\(\d{3})", lambda match: bytes([int(match[1], 8)]), mount[4])
        found[os.fsdecode(path)] = system[0].decode(), mount[5].startswith(b"ro")
    return found


def _likely_places(command: Sequence[str]) -> set[str]:
    """The existing files and folders that the command is likely to work in."""
    words = [word.rpartition("=")[2] for word in command]
    words += [".", "~", sys.prefix, tempfile.gettempdir(), settings.COMPILE_CACHE_URL.get()]
    paths = {os.path.realpath(os.path.expanduser(word)) for word in words}
    return {next(filter(os.path.exists, ancestry(path)), "/") for path in paths} - {"/"} | {os.getcwd()}


def _is_foreign(path: str) -> bool:
    """Whether we may write to it though its owner or group is another's, whom the namespace cannot name."""
    found = os.lstat(path)
    is_ours = (found.st_uid, found.st_gid) == (os.geteuid(), os.getegid())
    is_public = found.st_mode & stat.S_ISVTX or stat.S_ISLNK(found.st_mode)
    return not is_ours and not is_public and os.access(path, os.W_OK)


def _open_channels() -> Iterator[str]:
    """The sockets and shared memory of other programs, which do not work through an overlay."""
    with suppress(OSError):
        yield from map(os.fsdecode, set(re.findall(rb" (/.*)", Path("/proc/net/unix").read_bytes())))
    with suppress(OSError):
        files = [entry.path for entry in os.scandir(SHARED_MEMORY) if entry.is_file()]
        yield from filter(IPC_OBJECT.match, files)


class _NewRoot:
    def __init__(self, store: Store, places: set[str]) -> None:
        self._store, self._places, self._root = store, places, f"{store.folder}/root"
        self._mounts = _mounts()
        self._holds_mounts = {each for path in self._mounts for each in ancestry(os.path.dirname(path))}
        # The kernel cannot copy up a folder that is another user's, so these are in the upper layer already.
        self._prepared = sorted({each for path in (*places, "/var/tmp") for each in ancestry(path)})

    def build(self) -> None:
        if any(kind == "autofs" and not is_system(path) for path, (kind, _) in self._mounts.items()):
            raise OSError("an automounted folder would be missing from the new root")
        if os.getcwd() in ("/", *self._holds_mounts):
            raise OSError("the files of the working folder would be read-only")
        for name in ("root", "work"):
            os.mkdir(f"{self._store.folder}/{name}")
        os.setxattr(f"{self._store.folder}/work", "user.probe", b"")  # Overlayfs needs these attributes.
        libc("mount", None, "/", None, _MS_REC | _MS_PRIVATE, None)
        libc("mount", self._store.upper, self._root, None, _MS_BIND, None)
        self._rebuild("/")
        if os.path.isdir(SHARED_MEMORY) and not os.path.islink(SHARED_MEMORY):
            self._mirror_folder(SHARED_MEMORY)
            self._cover(SHARED_MEMORY)
        for path in _open_channels():
            with suppress(OSError):
                self._bind(os.path.realpath(path), recursively=False)
        for path in self._store.shared:
            self._bind(path, recursively=False)
        os.chdir(self._root)
        libc("mount", ".", "/", None, _MS_MOVE, None)

    def _bind(self, path: str, recursively: bool = True) -> None:
        libc("mount", path, self._root + path, None, _MS_BIND | _MS_REC * recursively, None)

    def _bind_read_only(self, path: str) -> None:
        self._bind(path)
        change = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
        libc("syscall", _SYS_MOUNT_SETATTR, _AT_FDCWD, self._root + path, _AT_RECURSIVE, change, len(change))

    def _mirror_folder(self, path: str) -> None:
        """Make it in the upper layer, where it is ours, with the access that we have to the real one."""
        os.makedirs(place := self._store.upper + path, exist_ok=True)
        os.chmod(
            place, stat.S_IMODE(os.stat(path).st_mode) & ~0o200 | 0o500 | 0o200 * os.access(path, os.W_OK)
        )
        os.utime(place, (0, 0))

    def _rebuild(self, folder: str) -> None:
        for entry in list(os.scandir(folder)):
            place = self._store.upper + entry.path
            if entry.is_symlink():
                os.symlink(os.readlink(entry), place)
            elif entry.is_dir():
                self._mirror_folder(entry.path)
                self._cover(entry.path)
            elif os.path.exists(entry):
                Path(place).touch()
                os.utime(place, (0, 0))
                (self._bind_read_only if entry.is_file() else self._bind)(entry.path)
        self._mirror_folder(folder)

    def _cover(self, folder: str) -> None:
        if is_system(folder):
            self._bind(folder)
        elif folder in self._holds_mounts and os.access(folder, os.R_OK | os.X_OK):
            self._rebuild(folder)
        elif self._mounts.get(folder, ("", False))[1]:
            self._bind_read_only(folder)
        else:
            try:
                self._overlay(folder)
            except OSError:  # Some file systems, such as FAT, cannot be a lower layer.
                if any(is_within(place, folder) for place in self._places):
                    raise
                self._bind_read_only(folder)

    def _overlay(self, folder: str) -> None:
        for path in self._prepared:
            if is_within(path, folder) and os.path.isdir(path):
                self._mirror_folder(path)
        work = tempfile.mkdtemp(dir=f"{self._store.folder}/work")
        # Descriptors stand for the paths, whose commas and colons the options would misread.
        layers = [os.open(path, os.O_PATH) for path in (folder, self._store.upper + folder, work)]
        try:
            options = "lowerdir={},upperdir={},workdir={}".format(*(f"/proc/self/fd/{fd}" for fd in layers))
            libc("mount", "overlay", self._root + folder, "overlay", 0, f"{options},userxattr,volatile")
        finally:
            for fd in layers:
                os.close(fd)


def _build(store: Store, command: Sequence[str]) -> None:
    places = {path for path in _likely_places(command) if not is_system(path)}
    if any(map(_is_foreign, [*places, *os.listdir()])):
        raise OSError("the command's files could not be changed within a user namespace")
    uid, gid, folder = os.geteuid(), os.getegid(), os.getcwd()
    libc("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        Path("/proc/self", name).write_text(text)
    _NewRoot(store, places).build()
    os.chroot(".")
    os.chdir(folder)


def enter(store: Store, command: Sequence[str]) -> bool:
    """Whether it worked. A namespace cannot be left, so a child builds it, and we join only a whole one."""
    if not has_linux_files():
        return False
    folder, (report, reporter), (release, releaser) = os.getcwd(), os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            os.close(releaser)
            _build(store, command)
            os.write(reporter, b"1")
            os.read(release, 1)
        finally:
            os._exit(0)
    os.close(reporter)
    try:
        if not os.read(report, 1):
            return False
        try:
            namespaces = [os.open(f"/proc/{child}/ns/{name}", os.O_RDONLY) for name in ("user", "mnt")]
            libc("setns", namespaces[0], 0)
        except OSError:
            return False
        libc("setns", namespaces[1], 0)
        os.chdir(folder)
        return True
    finally:
        os.close(releaser)
        os.waitpid(child, 0)
