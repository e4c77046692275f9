"""Write one file atomically: the old one stays in place until the new one is complete."""

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from localneuron.errors import HostError, InputError, LocalNeuronError
from localneuron.files import temporary

FilePath = str | os.PathLike[str]

# `Path` folds the two slashes of a URL into one, and `abspath` puts a folder before it.
_URL = re.compile(
    r"^[a-z][a-z0-9+.-]+://|(^|/)(s3[an]?|gc?s|hdfs|https?|s?ftp|az|abfss?|hf|file):(/|$)", re.I
)
_STAGED = re.compile(rf"{temporary.NAME.pattern}/new(/|$)")  # The part of a path that `atomic_update` adds.
_NO_ROOM = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "your disk quota is full",
    errno.EFBIG: "the disk is full, or limits the size of a file",
}
_ACL = "system.posix_acl_access"


class UrlError(InputError, OSError, RuntimeError):
    """A URL was given for a local path. `open` raises an OSError for that, `torch.save` a RuntimeError."""


def is_url(path: FilePath) -> bool:
    return bool(_URL.search(os.fspath(path)))


def require_local(path: FilePath) -> None:
    if is_url(path):
        raise UrlError(
            f"Cannot write {os.fspath(path)}",
            cause="it is a URL, and this function writes only local files",
            fix="Save to a local path, and upload that. NxD's save_checkpoint takes s3:// URLs.",
        )


@contextmanager
def explained(path: FilePath) -> Iterator[None]:
    """Turn a failed write into an error that names the file and the reason."""
    require_local(path)
    try:
        yield
    except LocalNeuronError:
        raise
    except Exception as error:
        # PyTorch answers a failed write with an error of its own, about a position in its archive.
        reason: BaseException | None = error
        while reason and not (isinstance(reason, OSError) and (reason is error or reason.errno in _NO_ROOM)):
            reason = reason.__context__
        if not isinstance(reason, OSError):
            raise
        shown = _STAGED.sub("", os.fspath(path))
        cause = f"{reason.strerror or reason} (folder: {os.path.dirname(os.path.abspath(shown))})"
        fix = "Choose a folder that exists, is writable and has free space."
        if reason.errno in _NO_ROOM:
            cause, fix = f"{_NO_ROOM[reason.errno]}: {cause}", "Free some space, or save to another disk."
        raise HostError(f"Cannot write {shown}", cause=cause, fix=fix) from None


def require_writable(path: Path) -> None:
    """Refuse a read-only file as `open` does, since a rename would replace it."""
    if path.exists() and not os.access(path, os.W_OK, effective_ids=True):
        raise PermissionError(errno.EACCES, f"{os.strerror(errno.EACCES)}: {path.name} is read-only")


def copy_permissions(old: Path, new: Path) -> None:
    """Copy the owner, group, access list and mode, as far as this user and file system allow."""
    found = old.stat()
    for owner in (-1, found.st_uid):
        with suppress(OSError):
            os.chown(new, owner, found.st_gid)
    if hasattr(os, "getxattr"):
        with suppress(OSError):
            os.setxattr(new, _ACL, os.getxattr(old, _ACL))
    mode = stat.S_IMODE(found.st_mode)
    if new.stat().st_gid != found.st_gid:  # Another group must not gain what the old one was given.
        mode &= ~0o070 | (mode & 0o007) << 3
    with suppress(OSError):
        new.chmod(mode)


@contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once the block has ended without an error."""
    with explained(path):
        if os.path.exists(path) and not os.path.isfile(path):
            # Renaming over a device such as /dev/null would replace it.
            with open(path, "wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        require_writable(target)
        if not _STAGED.search(str(target)):
            temporary.clear_abandoned(target.parent)
        replaces = target.exists()
        with temporary.hidden_file(target, 0o600 if replaces else 0o666) as (partial, fd):
            with open(os.dup(fd), "r+b") as file:
                yield file
            if replaces:
                os.fsync(fd)  # Else a power cut could take both files.
            with suppress(FileNotFoundError):
                copy_permissions(target, partial)
            os.replace(partial, target)


def write_text(path: FilePath, text: str) -> None:
    """Write UTF-8 atomically. What it cannot hold, such as the stray bytes of a file's name, is escaped."""
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def make_folder(path: FilePath) -> Path:
    with explained(path):
        (folder := Path(path)).mkdir(parents=True, exist_ok=True)
    return folder
