"""What the commands that serve something share: loopback by default, and a clear word on a busy port."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from localneuron import differences
from localneuron.errors import HostError
from localneuron.network import LOOPBACK

differences.Harmless(
    "The exporter and the profile's server listen on loopback unless given `--address`.",
    "manual",
)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def add_address_arguments(parser: argparse.ArgumentParser, port: int, *aliases: str) -> None:
    parser.add_argument(*aliases, "--port", type=_port, default=port, help="default: %(default)s")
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
