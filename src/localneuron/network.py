"""Find the addresses on which the processes of a job listen. Each caller words its own errors."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from localneuron import system

LOOPBACK = "127.0.0.1"


def resolve(host: str) -> str:
    """The host's IP address. An IPv4 one is preferred."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def address_towards(address: str, port: int) -> str:
    """The local address that a connection to `address` would come from."""
    with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, port))  # This only picks a route, and sends nothing.
        return probe.getsockname()[0]


@contextmanager
def reserved_port() -> Iterator[int]:
    """Reserve a free port on loopback, so that no other process takes it while a server starts up.

    It is bound but not listening, so a server that sets SO_REUSEADDR, as all of ours do, can take it.
    """
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((LOOPBACK, 0))
        port = reservation.getsockname()[1]
        if not system.IS_LINUX:  # There a second socket cannot take the address, so the port is only chosen.
            reservation.close()
        yield port
