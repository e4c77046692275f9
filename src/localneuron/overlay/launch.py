"""Start a command on an overlay, and remove an overlay that outlives its command. Each runs as a process."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from localneuron import settings, system
from localneuron.overlay import commands, guard, namespace
from localneuron.overlay.store import Store

_POLL_SECONDS = 1
_SHELLS = ("bash", "sh")
_PLAIN_WORDS = re.compile(r"[\w\-./:,=+@%*?~'\" ]+")  # One command, with no redirection or substitution.
_READERS = frozenset(
    "cat date df du echo grep head hostname id ls lscpu nproc ps pwd sleep sw_vers sysctl tail true uname wc "
    "which whoami".split()
)
_GIT_READERS = ("describe", "rev-parse")


def _python(function: str) -> list[str]:
    return [sys.executable, "-Pc", f"import sys, {__name__} as m; m.{function}(*sys.argv[1:])"]


def wrapped(store: Store, command: Sequence[str], program: str | None = None) -> list[str]:
    """The command that runs `command` on the overlay. `program` is the file to run, if not its first word."""
    return [*_python("main"), store.folder, program or command[0], *command]


def _is_python(program: str) -> bool:
    """Whether it is this installation's Python or one of its scripts, which load the Python overlay."""
    path = os.path.abspath(shutil.which(program) or program)
    with suppress(OSError), open(path, "rb") as file:
        if (line := file.readline(4096)).startswith(b"#!") and line[2:].split():
            path = os.fsdecode(line[2:].split()[0])
    folder, name = os.path.split(path)
    return folder == os.path.dirname(sys.executable) and name.startswith("python")


def _is_harmless(folder: str, program: str, arguments: Sequence[str]) -> bool:
    """Whether a program can run with no guard: it only reads, or its writes go through the Python overlay."""
    name, first = os.path.basename(program), "".join(arguments[:1])
    if name in _SHELLS and first == "-c" and len(arguments) == 2 and _PLAIN_WORDS.fullmatch(arguments[1]):
        with suppress(ValueError):  # A quote is left open.
            program, *arguments = shlex.split(arguments[1])
            return _is_harmless(folder, program, arguments)
    is_stand_in = os.path.dirname(shutil.which(program) or "") == f"{folder}/bin"
    only_reads = (
        name in _READERS or (name == "git" and first in _GIT_READERS) or [*arguments] == ["--version"]
    )
    return is_stand_in or only_reads or _is_python(program)


def main(folder: str, program: str, *command: str) -> None:
    """Become the command, under the best protection that this host allows."""
    store, is_outermost = Store(folder), not os.path.isdir(f"{folder}/bin")  # See `commands`.
    if is_outermost and namespace.enter(store, command):
        store.set_flag("kernel")
    else:
        if is_outermost:
            _remove(store.upper)
            os.mkdir(store.upper)
            os.environ["PATH"] = commands.create(folder)
        if guard.enter(store):
            os.environ[settings.OVERLAY_GUARD.name] = "1"
        elif not _is_harmless(folder, program, command[1:]):
            print(
                f"localneuron: cannot run {program!r} in a run that computes no values: this host allows "
                "neither user namespaces nor seccomp notifications, so it could destroy your files. "
                "Run this environment's Python programs only, or use Linux 5.9 or later.",
                file=sys.stderr,
            )
            sys.exit(126)
    os.environ[settings.OVERLAY.name] = folder
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(program, command)
    except OSError as error:
        print(f"localneuron: cannot run {program!r}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def is_in_use(store: Store) -> bool:
    """Whether another process of the run is still alive."""
    return any(each.get(settings.OVERLAY.name) == store.folder for each in system.other_environments())


def _remove(folder: str) -> None:
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            with suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)  # Overlayfs leaves folders that even their owner cannot read.
    with suppress(OSError):
        os.chmod(folder, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def remove_when_unused(folder: str) -> None:
    if os.fork():  # The caller waits for the parent, and nobody for the child.
        return
    while is_in_use(Store(folder)):
        time.sleep(_POLL_SECONDS)
    _remove(folder)


def discard(store: Store, is_in_use: bool) -> None:
    """Delete the store: now, or in the background once the run's last process has ended."""
    if not is_in_use:
        _remove(store.folder)
        return
    variables = {name: value for name, value in os.environ.items() if name != settings.OVERLAY.name}
    null, command = subprocess.DEVNULL, [*_python("remove_when_unused"), store.folder]
    subprocess.run(command, stdin=null, stdout=null, stderr=null, env=variables, start_new_session=True)
