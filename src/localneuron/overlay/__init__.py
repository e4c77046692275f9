"""Keep a run that computes no values from changing the user's files, whichever library saves them.

Such a run works on a copy-on-write overlay of the file system. Its processes read back what they wrote, so
a script runs to its end, and the overlay is then thrown away. `docs/saving.md` has the rules.
"""

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from localneuron import differences, settings
from localneuron.files.writing import explained
from localneuron.overlay import calls, commands, native
from localneuron.overlay.view import View, computes_no_values

differences.Harmless(
    "A trial run or a dry run changes none of your files, and leaves no checkpoint. On the device, a trial "
    "run writes checkpoints that must not be used.",
    "manual",
)

_MOST_LISTED = 20


@cache
def _view_in(store: str) -> View:
    """This process's view, which its file functions use from now on."""
    view = View(store)
    calls.install(view)
    native.install(view)
    return view


def join() -> None:
    """Use the overlay that a parent process has started."""
    if (store := settings.OVERLAY.get()) and os.path.isdir(store):
        _view_in(store)


def _create() -> dict[str, str]:
    """A new overlay, as the variables that make a process use it."""
    with explained(tempfile.gettempdir()):
        store = os.path.realpath(tempfile.mkdtemp(prefix="localneuron-overlay-"))
        View(store).create()
        search_path = commands.create(store)
    return {settings.OVERLAY.name: store, "PATH": search_path}


def _end(store: str) -> str:
    """Throw the overlay away, and say what was in it."""
    skipped = View(store).finish()
    shutil.rmtree(store, ignore_errors=True)
    if not skipped:
        return ""
    lines = [f"  not {what}: {_shown(path)}" for path, what in skipped[:_MOST_LISTED]]
    lines += [f"  and {len(skipped) - _MOST_LISTED} more"] * (len(skipped) > _MOST_LISTED)
    heading = "[localneuron] This run computed no values, so it skipped these changes to your files:"
    return "\n".join([heading, *lines, ""])


def _shown(path: str) -> str:
    text = path.removeprefix(os.getcwd() + os.sep)
    return text if text.isprintable() else ascii(text)


@contextmanager
def protecting() -> Iterator[dict[str, str]]:
    """The variables for a command that will compute no values. At the end, print what it skipped."""
    if settings.OVERLAY.get() and computes_no_values():  # An outer command does both.
        yield {}
        return
    variables = _create()
    try:
        yield variables
    finally:
        print(_end(variables[settings.OVERLAY.name]), end="", flush=True)


@cache
def _own_variables() -> dict[str, str]:
    """The overlay of a script that none of our commands started, which ends with this process."""
    variables, owner = _create(), os.getpid()

    def end() -> None:
        if os.getpid() == owner:
            _view_in(store := variables[settings.OVERLAY.name]).is_closed = True
            print(_end(store), end="", file=sys.stderr)

    atexit.register(end)
    return variables


def start() -> None:
    """If this run computes no values, protect the user's files from this process and its children."""
    if computes_no_values() and not settings.OVERLAY.get():
        os.environ.update(_own_variables())
        join()


def _store() -> str:
    return settings.OVERLAY.get() or _own_variables()[settings.OVERLAY.name]


def note_zeros() -> None:
    """Call before a run is given zeros in place of values. Whatever it writes from then on may hold them."""
    if computes_no_values():
        _view_in(_store()).diverge()


def scratch_folder() -> str:
    """A folder that the processes of a run that computes no values share, and that ends with it."""
    return os.path.join(_store(), "scratch")
