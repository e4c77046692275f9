"""Write several files of a folder, so that any reader finds all the old ones or all the new ones.

No system call renames several files at once, and swapping the folder would disturb the user's other files.
So each name first becomes a symbolic link that leads, through one shared link, to its old file. A single
rename then points the shared link at the new files, and each name becomes a plain file again. A kill at any
step leaves one whole save, which needs no repair before it is read.
"""

import errno
import fcntl
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from localneuron.files import temporary
from localneuron.files.temporary import SWITCH
from localneuron.files.writing import FilePath, copy_permissions, explained, make_folder, require_writable

T = TypeVar("T")

_OLD, _NEW, _NAMES = "old", "new", "names.json"
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV)
_LOCK_TIMEOUT_SECONDS = 60  # The lock is held only for renames.


@contextmanager
def atomic_update(folder: FilePath, superseded: Callable[[], Iterable[Path]] = tuple) -> Iterator[Path]:
    """Yield an empty staging folder. If the block succeeds, its files move into `folder` in one step.

    `superseded` lists the files of the earlier save. Those that were not written again go in the same step.
    """
    root = make_folder(folder)
    with explained(folder):
        temporary.clear_abandoned(root)
        with temporary.hidden_folder(root) as work:
            (work / _NEW).mkdir()
            yield work / _NEW
            for path in filter(Path.is_file, leaves(work / _NEW)):
                with open(path, "rb") as file:
                    os.fsync(file.fileno())  # Else a power cut could take both saves.
            with turn(root):
                _commit(root, work, {path.relative_to(root) for path in superseded()})


def named(folder: FilePath, pattern: str) -> list[Path]:
    """The entries of `folder` whose whole name matches a regular expression."""
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [Path(folder, name) for name in sorted(names) if re.fullmatch(pattern, name)]


def leaves(path: Path) -> list[Path]:
    """The files and links at or under `path`."""
    if _is_folder(path):
        return [leaf for child in sorted(path.iterdir()) for leaf in leaves(child)]
    return [path] if os.path.lexists(path) else []


def read_consistently(paths: Callable[[], Iterable[Path]], read: Callable[[], T]) -> T:
    """Call `read`, and again if a save replaced any of `paths` meanwhile, so as never to mix two saves."""

    def identities() -> dict[Path, tuple[int, int]]:
        found = {}
        for path in paths():
            with suppress(OSError):
                found[path] = (status := path.stat()).st_ino, status.st_mtime_ns
        return found

    while True:
        before = identities()
        try:
            value = read()
        except Exception:
            if identities() == before:
                raise
        else:
            if identities() == before:
                return value


@contextmanager
def turn(root: Path) -> Iterator[None]:
    """Lock a folder against other saves, and first finish or roll back any save that was killed."""
    fd, deadline = os.open(root, os.O_RDONLY), time.monotonic() + _LOCK_TIMEOUT_SECONDS
    try:
        while not try_lock(fd, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise TimeoutError("another process has kept the folder locked for a minute")
            time.sleep(0.005)
        for work in temporary.abandoned(root):
            if (work / SWITCH).is_symlink():
                _resolve_links(root, work)
            temporary.remove(work)
        yield
    finally:
        try_lock(fd, fcntl.LOCK_UN)  # Closing would not do: a child forked meanwhile shares this lock.
        os.close(fd)


def try_lock(fd: int, kind: int) -> bool:
    """Take a lock, or return False if it is held. It succeeds on a file system that has no locks."""
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EBADF):
            raise
    return True


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _written(new: Path, root: Path) -> Iterator[Path]:
    """The paths under `root` that change: each file, and each folder that takes a file's place."""
    for child in sorted(new.iterdir()):
        if _is_folder(child) and not (root / child.name).is_file():
            yield from _written(child, root / child.name)
        else:
            yield root / child.name


def _commit(root: Path, work: Path, superseded: Collection[Path]) -> None:
    new = work / _NEW
    entries = os.listdir(new)
    if len(entries) == 1 and not superseded and not os.path.lexists(root / entries[0]):
        (new / entries[0]).rename(root / entries[0])
        return
    written = [path.relative_to(root) for path in _written(new, root)]
    kept = set(written)
    dropped = sorted(name for name in superseded if kept.isdisjoint([name, *name.parents]))
    for name in written:
        held = leaves(root / name) if _is_folder(root / name) else []
        if any(path.relative_to(root) not in superseded for path in held):
            raise IsADirectoryError(errno.EISDIR, f"{name} is a folder that holds other files")
        require_writable(root / name)
        # A shard with a new name is as private as the files whose place it takes.
        old = next((root / each for each in (name, *dropped) if (root / each).is_file()), None)
        if old and (new / name).is_file():
            copy_permissions(old, new / name)
    names = [*written, *dropped]
    (work / _NAMES).write_text(json.dumps(list(map(str, names))))
    try:
        _link_old_files(root, work, names)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        _move_one_by_one(root, work, written, dropped)
        return
    try:
        for name in names:
            _redirect(root, work, name)
        _point(work / SWITCH, _NEW, work)
    finally:
        _resolve_links(root, work)


def _link_old_files(root: Path, work: Path, names: Iterable[Path]) -> None:
    for name in names:
        (kept := work / _OLD / name).parent.mkdir(parents=True, exist_ok=True)
        if (root / name).is_symlink():
            kept.symlink_to((root / name).resolve())
        elif (root / name).is_file():
            os.link(root / name, kept)
    (work / SWITCH).symlink_to(_OLD)


def _link_destination(root: Path, work: Path, name: Path) -> str:
    return os.path.relpath(work.resolve() / SWITCH / name, (root / name).parent.resolve())


def _point(link: Path, destination: str, work: Path) -> None:
    (work / "link").symlink_to(destination)
    (work / "link").replace(link)


def _redirect(root: Path, work: Path, name: Path) -> None:
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    if _is_folder(root / name):
        (root / name).rename(work / _OLD / name)
    _point(root / name, _link_destination(root, work, name), work)


def _resolve_links(root: Path, work: Path) -> None:
    """Replace the links with the files of the save that the shared link points at, old or new."""
    for name in map(Path, json.loads((work / _NAMES).read_text())):
        source, target = work / SWITCH / name, root / name
        is_ours = target.is_symlink() and os.readlink(target) == _link_destination(root, work, name)
        if os.path.lexists(target) and not is_ours:
            continue
        if not os.path.lexists(source):
            _delete(root, name)
        elif target.parent.is_dir():
            if _is_folder(source):
                target.unlink(missing_ok=True)
            source.replace(target)
    (work / SWITCH).unlink()


def _delete(root: Path, name: Path) -> None:
    (root / name).unlink(missing_ok=True)
    with suppress(OSError):
        for parent in name.parents[:-1]:
            (root / parent).rmdir()


def _move_one_by_one(root: Path, work: Path, written: list[Path], dropped: list[Path]) -> None:
    """Commit without links. The old files are deleted first, so a kill leaves a gap and never a mix."""
    for name in (*written, *dropped):
        for path in leaves(root / name):
            _delete(root, path.relative_to(root))
    for name in written:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(work / _NEW / name, root / name)
