"""Keep a run that computes no values from changing the user's files, whichever program saves them.

Such a run works on a copy-on-write overlay of the file system. Its processes read back what they wrote, so
a script runs to its end. Then `commit` keeps what cannot hold zeros. `docs/saving.md` has the rules.

The overlay is the kernel's (`namespace`) wherever the host allows that. Elsewhere it is a `view`, which
Python's file functions go through (`calls`, `native`), as do the writes of all other programs (`guard`).
"""

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache

from localneuron import differences, settings
from localneuron.files.writing import explained
from localneuron.overlay import calls, commands, guard, launch, native
from localneuron.overlay.commit import Skipped, commit, withdraw_folders
from localneuron.overlay.store import Store, computes_no_values, is_within
from localneuron.overlay.view import View

differences.Harmless(
    "A trial run or a dry run changes none of your files, and leaves no checkpoint. On the device, a trial "
    "run writes checkpoints that must not be used.",
    "manual",
)

_MOST_LISTED = 20


@dataclass
class Protected:
    command: Sequence[str]  # What to start in place of the user's command.
    skipped: list[Skipped] = field(default_factory=list)  # Filled in when the run has ended.


@contextmanager
def protect(command: Sequence[str], shared: Sequence[str | os.PathLike[str]]) -> Iterator[Protected]:
    """Run a command that will compute no values on a new overlay. At the end, print what it skipped.

    The command changes the `shared` folders directly.
    """
    has_outer_overlay = settings.OVERLAY.get() and computes_no_values()
    if has_outer_overlay or not shutil.which(command[0]):  # The caller reports a missing program.
        yield Protected(command)
        return
    store = _create(shared)
    protected = Protected(launch.wrapped(store, command))
    try:
        yield protected
    finally:
        protected.skipped = _end(store)
        print(_describe(protected.skipped), end="", flush=True)


@contextmanager
def set_aside(
    command: Sequence[str], shared: Sequence[str | os.PathLike[str]], until: ExitStack
) -> Iterator[Protected]:
    """Hold back the file changes of a command that runs in the block. When `until` ends, add its new files.

    So a command that runs in between neither sees this one's files nor loses its own.
    """
    if not shutil.which(command[0]):
        yield Protected(command)
        return
    store = _create(shared)
    store.set_flag("aside")
    store.diverge()
    protected = Protected(launch.wrapped(store, command))
    until.callback(lambda: protected.skipped.extend(_end(store)))
    yield protected
    withdraw_folders(store)


def _create(shared: Sequence[str | os.PathLike[str]] = ()) -> Store:
    # A state folder that holds the user's project must not open the project to changes.
    folders = [path for path in map(os.path.realpath, shared) if not is_within(os.getcwd(), path)]
    for folder in folders:
        with suppress(OSError):  # The run reports a state folder that it cannot use.
            os.makedirs(folder, 0o700)
    with explained(tempfile.gettempdir()):
        store = Store(os.path.realpath(tempfile.mkdtemp(prefix="localneuron-overlay-")))
        store.create([*filter(os.path.isdir, folders)])
        guard.serve(store)
    return store


def _end(store: Store) -> list[Skipped]:
    store.is_closed, is_in_use = True, launch.is_in_use(store)
    try:
        skipped = commit(store, is_in_use)
    finally:
        launch.discard(store, is_in_use)
    return [each._replace(path=each.path.removeprefix(os.getcwd() + os.sep)) for each in skipped]


def _describe(skipped: Sequence[Skipped]) -> str:
    if not skipped:
        return ""
    lines = [f"  not {change}: {path if path.isprintable() else ascii(path)}" for path, change in skipped]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED} more"]
    heading = "[localneuron] This run computed no values, so it skipped these changes to your files:"
    return "\n".join([heading, *lines, ""])


@cache
def _joined(folder: str) -> Store:
    """The store in this folder, which this process's file functions use from now on."""
    store = Store(folder)
    if store.flag("kernel"):
        calls.install(store, None)
    else:
        calls.install(store, view := View(store))
        native.install(view)
    return store


def join() -> None:
    """Use the overlay that a parent process has started. Python calls this as it starts."""
    if (folder := settings.OVERLAY.get()) and os.path.isdir(folder):
        store = _joined(folder)
        if not store.flag("kernel") and store.is_active():
            calls.run_overlaid_script(View(store))
    else:
        os.environ.pop(settings.OVERLAY.name, None)  # That run has ended, so `start` makes a new overlay.


@cache
def _own_variables() -> dict[str, str]:
    """Create the overlay of a script that none of our commands started. It ends with this process."""
    folder, owner = _create().folder, os.getpid()

    def end() -> None:
        if os.getpid() == owner:
            print(_describe(_end(_joined(folder))), end="", file=sys.stderr)

    atexit.register(end)
    return {settings.OVERLAY.name: folder, "PATH": commands.create(folder)}


def _folder() -> str:
    return settings.OVERLAY.get() or _own_variables()[settings.OVERLAY.name]


def start() -> None:
    """If this run computes no values, protect the user's files from this process and its children."""
    if computes_no_values() and not settings.OVERLAY.get():
        os.environ.update(_own_variables())
        _joined(_folder())


def note_zeros() -> None:
    """Call before a run is given zeros in place of values. Whatever it writes from then on may hold them."""
    if computes_no_values():
        _joined(_folder()).note_zeros()


def scratch_folder() -> str:
    """A folder that the processes of a run that computes no values share, and that ends with it."""
    return os.path.join(_folder(), "scratch")
