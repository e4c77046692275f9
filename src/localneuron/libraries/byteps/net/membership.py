"""Job membership: joining a hub, agreeing on settings, detecting failures and ending together.

The scheduler is the hub of the servers and workers. A worker's root is the hub of its other ranks.
"""

import os
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import zmq

from localneuron import differences, settings
from localneuron.libraries.byteps.job import JobError
from localneuron.libraries.byteps.logs import listed, log, requested
from localneuron.libraries.byteps.net import addresses, messages, security, wire
from localneuron.libraries.byteps.net.loop import Loop, flush_on_close
from localneuron.settings import byteps

differences.Harmless(
    "Unlike in BytePS, a fault ends every role non-zero, and heartbeats are on by default.", "real library"
)

Handlers = Mapping[str, Callable[..., None]]

_FIRST_PROGRESS_SECONDS, _PROGRESS_SECONDS = 3.0, 10.0
_LATE_JOINER_SECONDS = 10.0  # How long a failed job's hub stays, to tell the roles that are still starting.
_MOST_REFUSALS = 5  # A single refusal may come from a hub that was closing.
_PROTOCOL = {"the protocol": str(wire.VERSION)}
_REFUSED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


def milliseconds(seconds: float | None) -> int:
    return min(max(1, int(seconds * 1000)), 2**31 - 1) if seconds else 0


def _control_socket(loop: Loop, kind: int, reader: Callable[[list[zmq.Frame]], None]) -> zmq.Socket:
    control = loop.socket(kind, reader)
    control.maxmsgsize = messages.MOST_BYTES
    # ZeroMQ's own threads beat, so a rank that is busy in Python is not taken for dead.
    control.heartbeat_ivl = milliseconds(byteps.PS_HEARTBEAT_INTERVAL.get())
    control.heartbeat_timeout = milliseconds(byteps.PS_HEARTBEAT_TIMEOUT.get())
    return control


def _lost(who: object) -> JobError:
    return JobError(f"Lost {who}: it was killed, or crashed, or stopped answering")


class JoinTimeout:
    """Logs from time to time which roles are missing, and raises at the join timeout."""

    def __init__(self) -> None:
        self._limit = byteps.PS_JOIN_TIMEOUT.get()
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()
        self._next_report = self._since + _FIRST_PROGRESS_SECONDS

    def wait_for(self, absent: str) -> str | None:
        """Log that `absent` is awaited if a report is due, and return the text."""
        now = time.monotonic()
        if self._limit and now - self._since >= self._limit:
            raise JobError(
                f"Gave up after {self._limit:g} s: {absent} never arrived. Check the counts and the address "
                f"that each role was given, or allow longer with {byteps.PS_JOIN_TIMEOUT.name}"
            )
        if now < self._next_report:
            return None
        self._next_report = now + _PROGRESS_SECONDS
        limit = f" of the {self._limit:g} s that {byteps.PS_JOIN_TIMEOUT.name} allows" if self._limit else ""
        text = f"Waiting for {absent} ({now - self._since:.0f} s{limit})"
        log.warning("%s", text)
        return text


@dataclass
class Member:
    peer: bytes
    role: str
    number: int
    process: str
    address: str
    is_gone: bool = False

    def __str__(self) -> str:
        return f"{self.role} {self.number} ({self.process})"


class Hub:
    """The coordinator of its members. Handlers get the sender and the fields. `complete` runs once."""

    def __init__(
        self,
        loop: Loop,
        name: str,
        secret: bytes,
        expected: Mapping[str, int],
        terms: Mapping[str, str],
        handlers: Handlers,
        complete: Callable[[], None],
    ) -> None:
        self._loop, self._name, self._expected = loop, name, expected
        self._handlers, self._complete = handlers, complete
        self._terms = {term: (value, name) for term, value in {**_PROTOCOL, **terms}.items()}
        self._members: dict[bytes, Member] = {}
        self._heard: set[bytes] = set()
        self._join_timeout, self._verbosity = JoinTimeout(), byteps.PS_VERBOSE.get()
        self._failure: str | None = None
        self._has_ended = self._is_listening = False
        self._socket = _control_socket(loop, zmq.ROUTER, self._receive)
        self._socket.router_mandatory = True
        self._zap_handler = security.guard(loop, self._socket, secret)
        flush_on_close(self._socket)
        loop.tickers.append(self._tick)

    def listen(self, endpoint: str, hint: str) -> None:
        addresses.bind(self._socket, endpoint, self._name.capitalize(), hint)
        self._is_listening = True

    @property
    def is_complete(self) -> bool:
        return len(self._members) == sum(self._expected.values())

    def members(self, role: str) -> list[Member]:
        return [member for member in self._members.values() if member.role == role]

    def agreed(self, term: str) -> str:
        return self._terms[term][0]

    def send(self, member: Member, message: str, /, **fields: Any) -> None:
        if self._verbosity >= 2 and message != "probe":
            requested.info("Sent %s to %s", message, member)
        if not self._send(member.peer, messages.encode(message, **fields)):
            member.is_gone = True

    def send_all(self, role: str, message: str, /, **fields: Any) -> None:
        for member in self.members(role):
            self.send(member, message, **fields)

    def end(self) -> None:
        self._has_ended = True
        for member in self._members.values():
            self.send(member, "end")

    def fail(self, text: str) -> None:
        self._failure = text
        for peer in self._heard:
            self._send(peer, messages.encode("fail", text=text))

    def notify_late_joiners(self) -> None:
        """After `fail`, stay to tell the roles that are still starting, which would otherwise wait."""
        self._loop.keep_only(self._socket, self._zap_handler)
        deadline = time.monotonic() + _LATE_JOINER_SECONDS
        while self._is_listening and len(self._heard) < sum(self._expected.values()):
            if time.monotonic() > deadline:
                break
            self._loop.turn()

    def _send(self, peer: bytes, frame: bytes) -> bool:
        return self._loop.send(self._socket, [peer, frame])

    def _receive(self, frames: list[zmq.Frame]) -> None:
        peer = frames[0].bytes
        try:
            self._handle(peer, *messages.decode(frames[1:]))
        except wire.MalformedError as error:
            log.warning("Dropped a message: %s", error)

    def _handle(self, peer: bytes, message: str, fields: dict[str, Any]) -> None:
        member = self._members.get(peer)
        if self._verbosity >= 2:
            requested.info("Received %s from %s", message, member or "a new peer")
        if message in ("join", "fail"):
            self._heard.add(peer)
        if self._failure is not None:
            self._send(peer, messages.encode("fail", text=self._failure))
        elif self._has_ended:
            return
        elif message == "fail":
            raise JobError(fields["text"])
        elif message == "join" and member is None:
            self._admit(peer, **fields)
        elif member is not None and message in self._handlers:
            self._handlers[message](member, **fields)
        elif message != "join":
            raise wire.MalformedError(f"{message!r} is out of place")

    def _admit(self, peer: bytes, role: str, number: int, process: str, address: str, terms: list) -> None:
        if role not in self._expected or any(len(pair) != 2 for pair in terms):
            raise wire.MalformedError("it asks to join as no known role")
        others = self.members(role)
        member = Member(peer, role, len(others) if role == "server" else number, process, address)
        for term, value in terms:
            first_value, first = self._terms.setdefault(term, (value, str(member)))
            if value != first_value:
                raise JobError(
                    f"Roles disagree on {term}: {first} has {first_value}, but {member} has {value}"
                )
        if member.number >= self._expected[role]:
            raise JobError(f"One {role} too many: {member} came, but the job has {self._expected[role]}")
        for other in others:
            if other.number == member.number:
                setting = settings.DMLC_WORKER_ID if role == "worker" else settings.BYTEPS_LOCAL_RANK
                raise JobError(f"Duplicate {setting.name}: both {other} and {member} have joined")
        self._members[peer] = member
        if self._verbosity:
            requested.info("Connected: %s", member)
        self.send(member, "welcome")
        self._join_timeout.restart()
        if self.is_complete:
            self._complete()

    def _tick(self) -> None:
        for member in self._members.values():
            self.send(member, "probe")  # Sending is how a router learns that a peer has gone.
        self._loop.drain(self._socket)  # Read any final message before reporting a lost peer.
        if self._has_ended:
            return
        for member in self._members.values():
            if member.is_gone:
                raise _lost(member)
        if not self.is_complete:
            present = {(member.role, member.number) for member in self._members.values()}
            everyone = ((role, number) for role, count in self._expected.items() for number in range(count))
            absent = listed([f"{r} {n}" for r, n in everyone if (r, n) not in present])
            try:
                progress = self._join_timeout.wait_for(absent)
            except JobError:
                self._is_listening = False  # After a join timeout, nobody waits for late joiners.
                raise
            if progress:
                for member in self._members.values():
                    self.send(member, "warn", text=progress)


class Link:
    """A member's connection to its hub. What is sent before the hub's welcome waits for it."""

    def __init__(self, loop: Loop, hub: str, endpoint: str, secret: bytes, handlers: Handlers) -> None:
        self._loop, self._endpoint, self._handlers = loop, endpoint, handlers
        self._hub = f"{hub} at {endpoint}" if endpoint.startswith("tcp") else hub
        self._join_message = b""
        self._backlog: list[bytes] = []
        self._join_timeout, self._verbosity = JoinTimeout(), byteps.PS_VERBOSE.get()
        self._refusals = 0
        self._is_down = self.is_welcome = self.has_ended = False
        self._socket = _control_socket(loop, zmq.DEALER, self._receive)
        security.present(self._socket, secret)
        loop.monitor(
            self._socket, zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _REFUSED, self._on
        )
        loop.tickers.append(self._tick)
        addresses.connect(self._socket, endpoint)

    def join(self, role: str, number: int, address: str, terms: Mapping[str, str]) -> None:
        process = f"pid {os.getpid()} on {socket.gethostname()}"
        pairs = list({**_PROTOCOL, **terms}.items())
        self._join_message = messages.encode(
            "join", role=role, number=number, process=process, address=address, terms=pairs
        )

    def send(self, message: str, /, **fields: Any) -> None:
        if self._verbosity >= 2:
            requested.info("Sent %s to %s", message, self._hub)
        frame = messages.encode(message, **fields)
        if self.is_welcome:
            self._send(frame)
        else:
            self._backlog.append(frame)

    def fail(self, text: str) -> None:
        if not self._is_down:
            flush_on_close(self._socket)
            self._send(messages.encode("fail", text=text))

    def _send(self, frame: bytes) -> None:
        self._loop.send(self._socket, [frame])  # If the hub has gone, a tick says so.

    def _on(self, event: int) -> None:
        if self.is_welcome:
            self._is_down |= event == zmq.EVENT_DISCONNECTED
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            # On every connection, since the first may be to the hub of a job that has just ended.
            self._refusals = 0
            self._send(self._join_message)
        elif event & _REFUSED:
            self._refusals += 1
            if self._refusals >= _MOST_REFUSALS or event != zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:
                self._is_down = True
                raise JobError(
                    f"Refused by {self._hub}: its {byteps.PS_SECRET.name} differs, or it is another program"
                )

    def _receive(self, frames: list[zmq.Frame]) -> None:
        try:
            message, fields = messages.decode(frames)
        except wire.MalformedError as error:
            log.warning("Dropped a message: %s", error)
            return
        if self._verbosity >= 2 and message != "probe":
            requested.info("Received %s from %s", message, self._hub)
        if message == "fail":
            self._is_down = True
            raise JobError(fields["text"])
        if message == "warn":
            log.warning("%s", fields["text"])
        if message == "welcome":
            self.is_welcome = True
            if self._verbosity:
                requested.info("Connected: %s", self._hub)
            for frame in self._backlog:
                self._send(frame)
            self._backlog.clear()
        self.has_ended |= message == "end"
        if message in self._handlers:
            self._handlers[message](**fields)

    def _tick(self) -> None:
        if self._is_down:
            self._loop.drain(self._socket)  # Read any final message before reporting a lost peer.
            if not self.has_ended:
                raise _lost(self._hub)
        elif not self.is_welcome:
            self._join_timeout.wait_for(self._hub)
