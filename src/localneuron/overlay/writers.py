"""Identify the writes of localneuron, loggers and downloaders, which a dry run keeps."""

import _io
import os
import posix
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from localneuron import settings, system
from localneuron.overlay.store import Mark, Store, is_folder, version
from localneuron.overlay.view import WRITING

RENAMING = (posix.rename, posix.replace)
CHANGING = (_io.open, posix.open, posix.remove, posix.unlink, *RENAMING)

_PACKAGE = os.path.dirname(settings.__path__[0]) + os.sep
# These only pass a call on. The last, beside the package, wraps `open` to show the driver's files.
_PLUMBING = (
    f"{_PACKAGE}compiler/cache/store.py",
    f"{_PACKAGE}files/",
    f"{_PACKAGE}overlay/",
    f"{os.path.dirname(_PACKAGE[:-1])}/_localneuron_machine",
)
_BOOKKEEPERS = tuple(
    _PACKAGE + part
    for part in "compiler/ device/ frontends/trial.py host/ libraries/byteps/ observe/ runtime_log.py".split()
)
_RECORDERS_OF_VALUES = tuple(_PACKAGE + part for part in ("observe/snapshots.py", "compiler/workdir.py"))
_STANDARD_LIBRARY = os.path.dirname(re.__path__[0]) + os.sep
_LOGGING = f"{_STANDARD_LIBRARY}logging{os.sep}"
# The names under which Hugging Face's libraries and `torch.hub` download a file, before they rename it.
_UNFINISHED_DOWNLOAD = re.compile(r"\.(incomplete|[0-9a-f]{32}\.partial)$")


def is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def current(is_appending: bool = False) -> Mark | None:
    """The mark for a file that the calling code writes.

    The stack decides, because the caches, dumps and profiles can be anywhere, and have many writers.
    """
    frame = sys._getframe(1)
    while frame.f_back:
        file = frame.f_code.co_filename
        if file.startswith(_LOGGING):
            return Mark.LOG
        is_standard = file.startswith(("<frozen", _STANDARD_LIBRARY)) and "-packages" not in file
        if not is_standard and not file.startswith(_PLUMBING):
            if file.startswith(_BOOKKEEPERS) and not file.startswith(_RECORDERS_OF_VALUES):
                return Mark.OURS
            return Mark.LOG if is_appending and file.startswith(_PACKAGE) else None
        frame = frame.f_back
    return None


def _absolute(path: Any, folder_fd: int | None, follow: bool) -> str:
    start = "" if folder_fd is None else system.path_of(folder_fd)
    folder, name = os.path.split(full := os.path.join(start, os.fsdecode(path)))
    return os.path.realpath(full) if follow else os.path.join(os.path.realpath(folder), name)


@contextmanager
def noting(
    store: Store, real: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Iterator[bool]:
    """Mark the files that this call of a file function changes. Yields whether the caller is localneuron."""
    is_opening, is_renaming = real in (_io.open, posix.open), real in RENAMING
    mode = args[1] if len(args) > 1 else options.get("mode" if real is _io.open else "flags", "r")
    is_reading = is_opening and not (mode & WRITING if isinstance(mode, int) else str(mode).strip("rbt"))
    mark = current(is_appending=is_opening and mode == "a")
    paths = [*filter(is_path, args[: 1 + is_renaming])] if real in CHANGING and not is_reading else []
    if mark:
        for path, option in zip(
            paths, ("src_dir_fd", "dst_dir_fd") if is_renaming else ["dir_fd"], strict=False
        ):
            with suppress(OSError):
                path = _absolute(path, options.get(option), follow=is_opening)
                # A nameless temporary file is opened by its folder, whose other files are the user's.
                if not store.is_exempt(path) and not (is_opening and os.path.isdir(path)):
                    store.mark(mark, path)
    yield mark == Mark.OURS
    if len(paths) == 2 and _UNFINISHED_DOWNLOAD.search(os.fsdecode(paths[0])):
        with suppress(OSError):
            if not is_folder(found := os.lstat(path := _absolute(paths[1], None, follow=False))):
                store.mark(Mark.DOWNLOAD, path, version(found))
