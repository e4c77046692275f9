"""`localneuron run`: run a command on an instance that no other command shares."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from localneuron import settings, system
from localneuron.analysis.prices import instance_named
from localneuron.errors import HostError, InputError, SettingError
from localneuron.simulations import current_simulation
from localneuron.targets import releases
from localneuron.targets.chips import INF1
from localneuron.targets.instances import INSTANCE_TYPES

_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
RELEASE_HELP = (
    f"the release of the Neuron SDK: {releases.FIRST.name} to {releases.LATEST.name}, or latest "
    f"(default: ${settings.RELEASE.name}, else {releases.FIRST.name})"
)

Launch = Callable[[Sequence[str], Mapping[str, str]], int]


def release_name(text: str) -> str:
    """Parse the value of `--release`."""
    try:
        return releases.find(text.strip()).full_name
    except SettingError as error:
        raise argparse.ArgumentTypeError(f"{error.text}: {error.cause}, and latest") from None


def add_release_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--release", type=release_name, metavar="X.Y", help=RELEASE_HELP)


def under_release(name: str | None) -> AbstractContextManager[None]:
    """Name a release for a block and for the commands that it starts. None leaves the setting as it is."""
    return settings.temporarily(settings.RELEASE.name, name) if name else nullcontext()


def instance_names(named: Sequence[str]) -> list[str]:
    """Check the named instance types against the release, or else give the current one."""
    rows = [instance_named(name) for name in dict.fromkeys(named)]
    for row in rows:
        releases.require_target(releases.selected(), row.target or INF1, row.name)
    return [row.name for row in rows] or [current_simulation().instance.type.name]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_release_option(parser)
    parser.add_argument(
        "--instance",
        choices=list(INSTANCE_TYPES),
        metavar="TYPE",
        help=f"one of %(choices)s (default: ${settings.INSTANCE.name}, else the release's default)",
    )
    parser.add_argument("command_line", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="what to run")


def command_of(args: argparse.Namespace, tool: str) -> list[str]:
    command = args.command_line[1:] if args.command_line[:1] == ["--"] else args.command_line
    if not command or not command[0]:
        raise InputError(f"localneuron {tool}: name a command, as in: localneuron {tool} -- python app.py")
    return command


def run(args: argparse.Namespace) -> int:
    command = command_of(args, "run")
    with under_release(args.release):
        (name,) = instance_names([args.instance] if args.instance else [])
        with private_instance(name, bool(args.instance)) as (_, launch):
            return launch(command, {})


@contextmanager
def private_instance(
    name: str, is_named: bool, on_signal: Callable[[int], None] = lambda _: None
) -> Iterator[tuple[str, Launch]]:
    """Yield a new instance's state folder, and a function that runs a command on it with extra variables.

    That returns the command's exit status as a shell reports it: 128 + N if signal N ended it.
    `on_signal` is called with each signal for the command, before that is passed on.
    """
    # Signals are blocked from here on, so that none can prevent the folder's removal.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*_FORWARDED, signal.SIGCHLD])
    was_named = os.environ.get(settings.INSTANCE.name) and settings.LAUNCHED.get() != "default"
    chosen = {
        settings.INSTANCE.name: name,
        settings.LAUNCHED.name: "named" if is_named or was_named else "default",
    }

    def launch(command: Sequence[str], variables: Mapping[str, str]) -> int:
        environment = {**os.environ, settings.HOME.name: home, **chosen, **variables}
        return _spawn_and_wait(command, environment, [int(number) for number in mask], on_signal)

    try:
        with _private_home() as home:
            yield home, launch
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _private_home() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="localneuron-run-", ignore_cleanup_errors=True)
    except OSError as error:
        raise HostError(
            "Cannot create a state folder for the private instance",
            cause=str(error),
            fix="Set TMPDIR to a writable folder.",
        ) from None


def _spawn_and_wait(
    command: Sequence[str],
    environment: Mapping[str, str],
    mask: Sequence[int],
    on_signal: Callable[[int], None],
) -> int:
    try:
        # Python ignores these two signals, and the command would inherit that.
        defaults = (signal.SIGPIPE, signal.SIGXFSZ)
        pid = os.posix_spawnp(command[0], list(command), environment, setsigmask=mask, setsigdef=defaults)
    except OSError as error:
        print(f"localneuron: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126

    def receive(number: int, is_from_terminal: bool) -> None:
        on_signal(number)
        # The terminal has sent its Ctrl-C to the command too, and a second would cut its clean-up short.
        if not (is_from_terminal and number in _KEYBOARD):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    # The handlers catch what the kernel delivers to some library's thread, where signals are not blocked.
    handlers = {number: signal.signal(number, lambda n, _: receive(n, False)) for number in _FORWARDED}
    try:
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            if received := system.next_signal(_FORWARDED):
                receive(*received)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status
