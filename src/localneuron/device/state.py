"""Open files in the state folder safely: repair our own, and never trust another user's."""

import fcntl
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from localneuron import settings
from localneuron.errors import HostError

_PATIENCE_SECONDS = 2.0
_ATTEMPTS = 5


def open_file(folder: str, name: str) -> int:
    """Open a file for reading and writing, creating it and its folder as needed."""
    try:
        for _ in range(_ATTEMPTS - 1):
            with suppress(FileNotFoundError):  # The folder was deleted between two steps.
                return _open_file(folder, name)
        return _open_file(folder, name)
    except OSError as error:
        raise unusable(folder, error.strerror or str(error)) from None


def unusable(path: str, cause: str) -> HostError:
    return HostError(
        f"Cannot keep the simulated instance's state in {path}",
        cause=cause,
        fix=f"Set {settings.HOME.name} to a writable folder of your own, on a local disk.",
    )


def wait_for_lock(try_lock: Callable[[], object]) -> None:
    """Wait for a lock that is only ever held briefly. Go on without it if its holder seems to be stopped."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            try_lock()
            return
        except (BlockingIOError, PermissionError):
            time.sleep(0.001)


def _open_file(folder: str, name: str) -> int:
    home, folder_name = os.path.split(folder)
    with ExitStack() as stack:
        home_fd = _open_home(home)
        stack.callback(os.close, home_fd)
        stack.enter_context(_repairing(home_fd))
        if not _keep_or_clear(home_fd, folder, stat.S_IFDIR | 0o700):
            with suppress(FileExistsError):
                os.mkdir(folder_name, 0o700, dir_fd=home_fd)
        folder_fd = os.open(folder_name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=home_fd)
        stack.callback(os.close, folder_fd)
        _require_ours(folder, os.fstat(folder_fd))
        if not _keep_or_clear(folder_fd, os.path.join(folder, name), stat.S_IFREG | 0o600):
            deleted = _reopen_deleted(os.path.join(os.path.realpath(folder), name))
            if deleted is not None:
                return deleted
        return os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=folder_fd)


def _open_home(home: str) -> int:
    for part in (*Path(home).parents, Path(home)):
        if part.is_symlink():
            _require_ours(str(part), part.lstat(), or_root=True)
    with suppress(FileExistsError):
        os.makedirs(os.path.realpath(home), 0o700)
    fd = os.open(home, os.O_RDONLY | os.O_DIRECTORY)
    try:
        # Once more, in case a link was planted since.
        _require_ours(home, os.lstat(home), or_root=True)
        _require_ours(home, os.fstat(fd), or_root=True)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _require_ours(path: str, found: os.stat_result, *, or_root: bool = False) -> None:
    if found.st_uid != os.geteuid() and not (or_root and found.st_uid == 0):
        raise unusable(path, f"it belongs to another user (uid {found.st_uid}), who could forge its contents")


@contextmanager
def _repairing(home_fd: int) -> Iterator[None]:
    """Lock the folder, so that one process cannot remove what another has just repaired."""
    with suppress(OSError):  # Some file systems cannot lock a folder.
        wait_for_lock(lambda: fcntl.flock(home_fd, fcntl.LOCK_EX | fcntl.LOCK_NB))
    try:
        yield
    finally:
        with suppress(OSError):  # Closing would not do: a child forked meanwhile shares this lock.
            fcntl.flock(home_fd, fcntl.LOCK_UN)


def _keep_or_clear(parent_fd: int, path: str, mode: int) -> bool:
    """Return whether an entry of the right kind exists. Anything else is moved out of the way."""
    name = os.path.basename(path)
    try:
        found = os.lstat(name, dir_fd=parent_fd)
    except FileNotFoundError:
        return False
    _require_ours(path, found)
    # Writing through a hard link would change some other file.
    hard_link = stat.S_ISREG(found.st_mode) and found.st_nlink > 1
    if stat.S_IFMT(found.st_mode) == stat.S_IFMT(mode) and not hard_link:
        if found.st_mode != mode:
            os.chmod(name, stat.S_IMODE(mode), dir_fd=parent_fd)
        return True
    if stat.S_ISDIR(found.st_mode):
        os.rename(name, f"{name}.damaged-{time.time_ns()}", src_dir_fd=parent_fd, dst_dir_fd=parent_fd)
    else:
        os.unlink(name, dir_fd=parent_fd)
    return False


def _reopen_deleted(path: str) -> int | None:
    """Open the file that used to be at `path`, if a process still holds locks on it.

    A new file would start with no locks, and so hand out cores that are in use.
    """
    try:
        # A line reads "1: POSIX ADVISORY WRITE <pid> <device>:<inode> <start> <end>".
        rows = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
    except OSError:
        return None
    for pid in {row[4] for row in rows if row[1] == "POSIX"}:
        with suppress(OSError):
            for number in os.listdir(f"/proc/{pid}/fd"):
                link = f"/proc/{pid}/fd/{number}"
                with suppress(OSError):
                    if os.readlink(link) == f"{path} (deleted)" and os.stat(link).st_uid == os.geteuid():
                        return os.open(link, os.O_RDWR)
    return None
