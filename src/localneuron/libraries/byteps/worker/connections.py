"""A worker's connections to the servers."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import zmq

from localneuron.libraries.byteps.job import JobError, RankInfo
from localneuron.libraries.byteps.logs import listed, log, requested
from localneuron.libraries.byteps.net import addresses, security, wire
from localneuron.libraries.byteps.net.loop import Loop
from localneuron.libraries.byteps.net.membership import JoinTimeout, milliseconds
from localneuron.libraries.byteps.net.wire import Kind, MalformedError, Packet
from localneuron.settings import byteps

_EXPLANATION_SECONDS = 1.0  # When a server goes, the scheduler may be about to say why.


class Connections:
    def __init__(
        self,
        loop: Loop,
        place: RankInfo,
        servers: list[dict[str, Any]],
        has_window: bool,
        on_packet: Callable[[Packet], None],
    ) -> None:
        self._loop, self._place, self._on_packet = loop, place, on_packet
        self._names = [f"server {number} at {server['endpoint']}" for number, server in enumerate(servers)]
        self._silent = set(range(len(servers)))
        self._lost: tuple[int, float] | None = None
        self._join_timeout, self._verbosity = JoinTimeout(), byteps.PS_VERBOSE.get()
        self._sockets = [self._connect(number, **server) for number, server in enumerate(servers)]
        for number in range(len(servers)):
            self.send(number, Packet(Kind.HELLO, place.worker, priority=has_window))
        loop.tickers.append(self._tick)

    def send(self, server: int, packet: Packet) -> None:
        if self._verbosity >= 2:
            requested.info("Sent to server %d: %s", server, packet)
        if not self._loop.send(self._sockets[server], wire.encode(packet)):
            self._on_lost(server)

    def _connect(self, number: int, endpoint: str, token: str, encrypted: bool) -> zmq.Socket:
        if byteps.PS_ENCRYPT.get() and not encrypted:
            raise JobError(
                f"Roles disagree on {byteps.PS_ENCRYPT.name}: worker {self._place.worker} has 1, "
                f"but {self._names[number]} does not encrypt"
            )
        socket = self._loop.socket(zmq.DEALER, partial(self._receive, number))
        socket.maxmsgsize = wire.largest_frame(self._place.partition_bytes)
        # Heartbeats would queue behind tensors, so here the kernel watches for silence.
        socket.tcp_maxrt = milliseconds(byteps.PS_HEARTBEAT_TIMEOUT.get())
        security.present(socket, token.encode(), encrypted)
        self._loop.monitor(socket, zmq.EVENT_DISCONNECTED, lambda event: self._on_lost(number))
        addresses.connect(socket, endpoint)
        return socket

    def _receive(self, server: int, frames: list[zmq.Frame]) -> None:
        try:
            packet = wire.decode(frames, self._place.partition_bytes)
            if self._verbosity >= 2:
                requested.info("Received from server %d: %s", server, packet)
            if packet.kind is not Kind.HELLO:
                self._on_packet(packet)
                return
        except MalformedError as error:
            log.warning("Dropped a message: %s", error)
            return
        self._silent.discard(server)
        if self._verbosity:
            requested.info("Connected: %s", self._names[server])

    def _on_lost(self, server: int) -> None:
        self._lost = self._lost or (server, time.monotonic())

    def _tick(self) -> None:
        if self._lost and time.monotonic() - self._lost[1] > _EXPLANATION_SECONDS:
            raise JobError(f"Worker {self._place.worker} lost its connection to {self._names[self._lost[0]]}")
        if self._silent:
            self._join_timeout.wait_for(
                f"an answer from {listed([self._names[n] for n in sorted(self._silent)])}"
            )
