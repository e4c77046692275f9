"""End a dry run: save the files that cannot hold placeholder values, and list the rest."""

import glob
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from localneuron.files import temporary
from localneuron.overlay.store import Mark, Store, ancestry, is_folder, is_temporary, status_of, version


class Skipped(NamedTuple):
    path: str  # That of a new folder ends in a slash.
    change: str  # "written", "replaced" or "deleted".


class _Change(NamedTuple):
    path: str
    kind: str  # As `Skipped.change`.
    time_ns: int
    status: os.stat_result  # Of the entry in the upper layer.


def _is_opaque(folder: str) -> bool:
    """Whether the kernel's overlayfs hides the real folder behind this one, which was made in its place."""
    with suppress(OSError):
        return hasattr(os, "getxattr") and os.getxattr(folder, "user.overlay.opaque") == b"y"
    return False


def _is_content(found: os.stat_result) -> bool:
    """False for a pipe, a socket, and the empty file on which `namespace` mounts a real one."""
    is_mount_point = found.st_mtime_ns == 0 == found.st_size
    return stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR) and not is_mount_point


def _is_unchanged(path: str, real: os.stat_result, place: str, found: os.stat_result) -> bool:
    """The kernel copies a file up when it is opened for writing, whether or not anything is written."""
    if stat.S_ISLNK(found.st_mode) and stat.S_ISLNK(real.st_mode):
        return os.readlink(path) == os.readlink(place)
    return (version(found), found.st_mode) == (version(real), real.st_mode)


def _changes(upper: str, folder: str = "", is_opaque: bool = False) -> Iterator[_Change]:
    entries = {}
    with suppress(OSError):
        entries = {name: status_of(f"{upper}{folder}/{name}") for name in os.listdir(upper + folder)}
    if is_opaque and is_folder(status_of(folder)) and (own := status_of(upper + folder)):
        time_ns = min(each.st_ctime_ns for each in (own, *entries.values()) if each)
        for name in set(os.listdir(folder)) - entries.keys():
            yield _Change(f"{folder}/{name}", "deleted", time_ns, own)
    for name, found in entries.items():
        real = status_of(path := f"{folder}/{name}")
        if not found:
            continue
        if is_folder(found) and (is_folder(real) or not real):
            if not real and found.st_mtime_ns:
                yield _Change(path, "written", found.st_ctime_ns, found)
            yield from _changes(upper, path, is_opaque or _is_opaque(upper + path))
        elif stat.S_ISCHR(found.st_mode):  # A whiteout.
            yield from [_Change(path, "deleted", found.st_mtime_ns, found)] * bool(real)
        elif _is_content(found) and not (real and _is_unchanged(path, real, upper + path, found)):
            yield _Change(path, "replaced" if real else "written", found.st_ctime_ns, found)


def _apply(upper: str, change: _Change, is_in_use: bool) -> None:
    if change.kind == "deleted":
        os.unlink(change.path)
        return
    for folder in reversed(list(ancestry(change.path))[0 if is_folder(change.status) else 1 :]):
        with suppress(FileExistsError):
            os.mkdir(folder, stat.S_IMODE(os.stat(upper + folder).st_mode) | 0o700)
    if is_folder(change.status):
        return
    folder, name = os.path.split(change.path)
    partial = os.path.join(folder, temporary.new_name(name))
    try:
        if is_in_use:
            shutil.copy2(upper + change.path, partial, follow_symlinks=False)
        else:
            shutil.move(upper + change.path, partial)
        os.replace(partial, change.path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)


def _remove_late_files(store: Store, cutoff_ns: int) -> Iterator[str]:
    """Remove the real files that the Python overlay let the run create, if they may hold zeros after all."""
    for path, role in sorted(store.marked(Mark.CREATED), reverse=True):
        if role or not (found := status_of(path)) or store.is_exempt(path) or store.keeps_new(path, found):
            continue
        is_early = found.st_mtime_ns < cutoff_ns and not store.has_mark(Mark.MAPPED, path)
        if is_early and not (is_folder(found) and status_of(store.upper + path)):
            continue
        with suppress(OSError):
            # An empty checkpoint-10 would stop a run that resumes from the newest folder.
            (os.rmdir if is_folder(found) else os.unlink)(path)
            yield from [path] * (not is_folder(found))


def withdraw_folders(store: Store) -> None:
    """Move into the store the empty real folders that the Python overlay let other programs create."""
    for path, role in sorted(store.marked(Mark.CREATED), reverse=True):
        if not role and not store.is_exempt(path):
            with suppress(OSError):
                os.rmdir(path)
                os.makedirs(store.upper + path, exist_ok=True)
            store.unmark(Mark.CREATED, path)


def commit(store: Store, is_in_use: bool) -> list[Skipped]:
    """Apply the changes that are kept, and return the rest. `is_in_use` leaves the store's files in place."""
    store.diverge()  # Whatever a background process writes from now on is too late.
    changes = sorted(_changes(store.upper), key=lambda change: change.time_ns)
    exempt = {change.path for change in changes if store.is_exempt(change.path)}
    # What follows a skipped change may depend on it, as the new name of a renamed file does.
    times = [change.time_ns for change in changes if change.kind != "written" and change.path not in exempt]
    cutoff_ns = min([os.stat(f"{store.folder}/diverged").st_mtime_ns, *times])
    folder = os.path.realpath(tempfile.gettempdir())
    new = {change.path: change.status for change in changes if change.kind == "written"}
    scratch = {path for path, found in new.items() if is_temporary(path, found.st_mode, folder)}

    def is_kept(change: _Change) -> bool:
        if change.kind != "written" or change.path in exempt:
            return change.path in exempt
        is_early = change.time_ns < cutoff_ns and not store.has_mark(Mark.MAPPED, change.path)
        is_scratch = not scratch.isdisjoint(ancestry(change.path))
        is_sound = store.is_set_aside and not store.flag("zeros")
        return is_early or is_sound or is_scratch or store.keeps_new(change.path, change.status)

    dropped = dict.fromkeys(_remove_late_files(store, cutoff_ns), "written")
    for change in changes:
        package, is_bytecode, _ = change.path.partition("/__pycache__")
        if is_bytecode and not status_of(package or "/"):  # It must not bring a skipped folder into being.
            continue
        with suppress(OSError):  # A change that cannot be applied is listed as skipped.
            if is_kept(change):
                _apply(store.upper, change, is_in_use)
                continue
        is_lock = change.path.endswith(".lock") and not change.status.st_size
        is_new_folder = change.kind == "written" and is_folder(change.status)
        if not (is_lock or is_new_folder or (change.kind == "deleted" and change.path in exempt)):
            dropped[change.path] = change.kind
    for path, _ in store.marked(Mark.DELETED):
        if status_of(path) and not store.has_mark(Mark.DELETED, os.path.dirname(path)):
            dropped.setdefault(path, "deleted")
    for module in (Path(each) for each in dropped if each.endswith(".py")):
        # Python would take this for the real module's bytecode if the size and the second are the same.
        for bytecode in module.with_name("__pycache__").glob(f"{glob.escape(module.stem)}.*.pyc"):
            with suppress(OSError):
                bytecode.unlink()
    skipped = {Skipped(_outermost_missing(path), kind) for path, kind in dropped.items()}
    return sorted(skipped, key=lambda each: (each.change == "written", each.path))


def _outermost_missing(path: str) -> str:
    """The path, or the new folder that holds it."""
    missing = [each + "/" for each in ancestry(os.path.dirname(path)) if not status_of(each)]
    return missing[-1] if missing else path
