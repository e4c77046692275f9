"""Messages between every pair of ranks. There is no hub, and a connection ends only with its rank."""

import json
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from localneuron.errors import HostError

Message = dict[str, Any]

_CONNECT_SECONDS = 120  # Every rank is listening by then, so only a fault takes this long.
_GREETING_SECONDS = 10
# A host that loses power closes nothing. The kernel notices within about 20 s.
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 5,
    "TCP_KEEPALIVE": 5,  # The same, on macOS.
    "TCP_KEEPINTVL": 3,
    "TCP_KEEPCNT": 5,
    "TCP_USER_TIMEOUT": 20_000,  # Milliseconds for which data may go unanswered.
}
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)

Password = Callable[[int, int], bytes]  # That one rank gives another. No outsider can compute it.


def connect(
    rank: int, listener: socket.socket, addresses: Mapping[int, tuple[str, int]], password: Password
) -> dict[int, socket.socket]:
    """Connect to each lower rank, and accept each higher one. A peer without the job's secret is ignored."""
    peers, deadline = {}, time.monotonic() + _CONNECT_SECONDS
    lower = {other: address for other, address in addresses.items() if other < rank}
    for other, (host, port) in lower.items():
        try:
            peers[other] = socket.create_connection((host, port), _CONNECT_SECONDS)
            peers[other].sendall(password(rank, other))
        except OSError as error:
            raise HostError(
                f"Rank {rank} cannot reach rank {other} at {host}:{port}",
                cause=str(error.strerror or error),
                fix="Let the nodes reach each other on every port, and give --master_addr as an IP address.",
            ) from None
    awaited = {password(other, rank): other for other in addresses if other > rank}
    while awaited:
        listener.settimeout(max(deadline - time.monotonic(), 0.001))
        try:
            caller = listener.accept()[0]
        except TimeoutError:
            cause = (
                f"rank {min(awaited.values())} announced itself, but did not connect in {_CONNECT_SECONDS} s"
            )
            raise HostError(f"Rank {rank} cannot join the job", cause=cause) from None
        if (given := _received(caller, len(next(iter(awaited))), _GREETING_SECONDS)) in awaited:
            peers[other := awaited.pop(given)] = caller
            caller.sendall(password(rank, other))
        else:
            caller.close()
    for other in lower:
        if _received(peers[other], len(expected := password(other, rank)), _CONNECT_SECONDS) != expected:
            cause = f"rank {other} has ended, or another process answered in its place"
            raise HostError(f"Rank {rank} cannot join the job", cause=cause)
    return peers


def _received(peer: socket.socket, count: int, seconds: float) -> bytes:
    peer.settimeout(seconds)
    data = b""
    with suppress(OSError):
        while len(data) < count and (part := peer.recv(count - len(data))):
            data += part
    return data


def _take_messages(unread: bytearray) -> Iterator[Message]:
    """Take the whole messages from a buffer. Each is a line of JSON, and then the bytes of its payload."""
    while start := unread.find(b"\n") + 1:
        message = json.loads(unread[:start])
        if len(unread) < (end := start + message["payload"]):
            return
        message["payload"] = unread[start:end]
        del unread[:end]
        yield message


class Mesh:
    def __init__(self, peers: dict[int, socket.socket]) -> None:
        self._peers, self.others = peers, tuple(peers)
        self._sending = threading.RLock()
        for peer in peers.values():
            peer.settimeout(None)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _TCP_OPTIONS.items():
                if hasattr(socket, name):
                    peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def listen(self, receive: Callable[[int, Message | None], None]) -> None:
        """Start a thread that calls `receive` with each message, and with None once a rank is gone."""
        threading.Thread(target=self._listen, args=(receive,), name="neuron-ranks", daemon=True).start()

    def _listen(self, receive: Callable[[int, Message | None], None]) -> None:
        selector, unread = selectors.DefaultSelector(), {rank: bytearray() for rank in self._peers}
        for rank, peer in self._peers.items():
            selector.register(peer, selectors.EVENT_READ, rank)
        while selector.get_map():
            for key, _ in selector.select():
                rank, data = key.data, b""
                with suppress(OSError):
                    data = self._peers[rank].recv(2**16)
                unread[rank] += data
                for message in _take_messages(unread[rank]):
                    receive(rank, message)
                if not data:
                    selector.unregister(key.fileobj)
                    receive(rank, None)

    def send(self, message: Message, ranks: Iterable[int] | None = None, payload: bytes = b"") -> None:
        """Send to `ranks`, or to all other ranks. A rank that is gone is skipped."""
        data = f"{json.dumps(message | {'payload': len(payload)})}\n".encode() + payload
        with self._sending:
            for rank in self._peers if ranks is None else ranks:
                with suppress(OSError):
                    self._peers[rank].sendall(data, _NO_SIGNAL)

    def forget(self) -> None:
        """Close the sockets in a forked child, whose copies would hide the death of its parent."""
        for peer in self._peers.values():
            peer.close()
