"""What the commands share: error reporting without tracebacks, argument types, and listening on a port."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from localneuron import differences
from localneuron.errors import HostError, LocalNeuronError
from localneuron.network import LOOPBACK
from localneuron.targets import releases

_INTERRUPTED, _BROKEN_PIPE = 130, 141
differences.Harmless(
    "The exporter and the profile's server listen on loopback unless given `--address`.", "manual"
)


def run_command(action: Callable[[], int]) -> int:
    warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a character of a user's name.
    try:
        status = action()
        sys.stdout.flush()
        return status
    except LocalNeuronError as error:
        print(error, file=sys.stderr)
        return getattr(error, "exit_status", 1)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE


def whole_number(low: int, high: int) -> Callable[[str], int]:
    """Return an argparse type for a whole number from `low` to `high`."""

    def parse(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high:,}")
        return int(text)

    return parse


class _ToolsVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        def show() -> int:
            print(f"{parser.prog} {releases.selected().tools}{releases.MARK}")
            return 0

        parser.exit(run_command(show))


def add_version_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--version` to a command of the SDK's tools package."""
    parser.add_argument(
        "-v", "--version", action=_ToolsVersion, nargs=0, default=argparse.SUPPRESS, help="show the version"
    )


def add_address_arguments(parser: argparse.ArgumentParser, port: int, *aliases: str) -> None:
    parser.add_argument(
        *aliases, "--port", type=whole_number(0, 65535), default=port, help="default: %(default)s"
    )
    parser.add_argument("--address", default=LOOPBACK, help="to listen on (default: %(default)s)")


@contextmanager
def listening(args: argparse.Namespace) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise HostError(
            f"Cannot listen on {args.address}:{args.port}",
            cause=str(getattr(error, "strerror", error)),
            fix="Choose another --port or --address.",
        ) from None
