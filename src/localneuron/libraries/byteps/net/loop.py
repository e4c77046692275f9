"""A role's event loop. Only the thread that is running it may touch its sockets.

A ZeroMQ socket's descriptor signals a change once, and any call on the socket may swallow that signal. So a
socket that has been used counts as unsettled until it is found empty. `zmq.Poller` instead asks every socket
three times for each message, which takes longer than the rest of a small transfer.
"""

import os
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import zmq

from localneuron.libraries.byteps.job import JobError
from localneuron.settings import byteps

Reader = Callable[[list[zmq.Frame]], None]

TICK_SECONDS = 0.25
_LINGER_MILLISECONDS = 1000  # For a last message to leave.
_LONGEST_STREAK = 8  # Iterations for which a busy socket may starve the others.
# Plain integers and the compiled method, since pyzmq's enumerations and wrapper take longer than a send.
_POLLIN, _NO_WAIT, _MORE = int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_send_frame = zmq.backend.Socket.send


class Loop:
    def __init__(self) -> None:
        self._context = zmq.Context(byteps.BYTEPS_ZMQ_THREADS.get())
        self._context.set(zmq.MAX_SOCKETS, byteps.BYTEPS_ZMQ_SOCKETS.get())
        self._sockets: dict[int, zmq.Socket] = {}
        self._readers: dict[zmq.Socket, Reader] = {}
        self._maybe_readable: dict[zmq.Socket, int] = {}  # As `zmq_poll` takes them.
        self._calls: deque[Callable[[], None]] = deque()
        self._woken_fd, wakeup_fd = os.pipe()
        os.set_blocking(wakeup_fd, False)
        self._wakeup_fd: int | None = wakeup_fd
        self._wakeup_lock = threading.Lock()
        self._poller = selectors.DefaultSelector()
        self._poller.register(self._woken_fd, selectors.EVENT_READ)
        self._next_tick, self._streak = 0.0, 0
        self.tickers: list[Callable[[], None]] = []

    def socket(self, kind: int, reader: Reader) -> zmq.Socket:
        try:
            socket = self._context.socket(kind)
        except zmq.ZMQError as error:
            raise _out_of_sockets(error) from None
        # No limit on a queue: a full one would block or drop, and what is in flight is bounded anyway.
        socket.sndhwm = socket.rcvhwm = socket.linger = 0
        self._sockets[socket.fileno()], self._readers[socket] = socket, reader
        self._poller.register(socket.fileno(), selectors.EVENT_READ)
        self._maybe_readable[socket] = _POLLIN
        return socket

    def monitor(self, socket: zmq.Socket, events: int, reader: Callable[[int], None]) -> None:
        endpoint = f"inproc://monitor-{len(self._sockets)}"
        try:
            socket.monitor(endpoint, events)
        except zmq.ZMQError as error:
            raise _out_of_sockets(error) from None
        self.socket(zmq.PAIR, lambda frames: reader(frames[0].buffer[:2].cast("H")[0])).connect(endpoint)

    def send(self, socket: zmq.Socket, frames: Sequence[Any]) -> bool:
        """Send, and return False if the peer has gone. Arrays must not change until the peer answers."""
        self._maybe_readable[socket] = _POLLIN
        try:
            for frame in frames[:-1]:
                _send_frame(socket, frame, _MORE, type(frame) is bytes)
            _send_frame(socket, frames[-1], _NO_WAIT, type(frames[-1]) is bytes)
        except zmq.ZMQError:
            return False
        return True

    def call_soon(self, call: Callable[[], None], wake: bool = True) -> None:
        """Schedule a call on the loop, from any thread."""
        self._calls.append(call)
        if wake:
            self.wake()

    def wake(self) -> None:
        with self._wakeup_lock:
            if self._wakeup_fd is not None:
                with suppress(BlockingIOError):  # A full pipe wakes the loop too.
                    os.write(self._wakeup_fd, b"1")

    def turn(self, seconds: float = TICK_SECONDS) -> bool:
        """Handle what is due, waiting up to `seconds` for it. Return whether anything happened."""
        if self._calls:
            while self._calls:
                self._calls.popleft()()
            return True
        ready = zmq.zmq_poll(list(self._maybe_readable.items()), 0) if self._maybe_readable else []
        self._maybe_readable = dict(ready)
        self._streak += 1
        if not ready or self._streak >= _LONGEST_STREAK:
            self._streak = 0
            for key, _ in self._poller.select(0 if ready else seconds):
                if key.fd in self._sockets:
                    self._maybe_readable[self._sockets[key.fd]] = _POLLIN
                else:
                    os.read(key.fd, 2**16)
        came = bool(self._maybe_readable or self._calls)
        for socket in tuple(self._maybe_readable):
            self._read(socket)
        if (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + TICK_SECONDS
            for ticker in self.tickers:
                ticker()
        return came

    def drain(self, socket: zmq.Socket) -> None:
        while self._read(socket):
            pass

    def keep_only(self, *sockets: zmq.Socket) -> None:
        """Stop all work except reading these sockets."""
        for socket in self._readers.keys() - sockets:
            self._readers[socket] = lambda frames: None
        self._calls = deque(maxlen=0)
        self.tickers.clear()

    def close(self) -> None:
        with self._wakeup_lock:
            if self._wakeup_fd is not None:
                os.close(self._wakeup_fd)
                os.close(self._woken_fd)
            self._wakeup_fd = None
        self._poller.close()
        for socket in self._readers:
            socket.disable_monitor()
        for socket in self._readers:
            socket.close()
        self._context.term()

    def _read(self, socket: zmq.Socket) -> bool:
        self._maybe_readable[socket] = _POLLIN
        try:
            frames = [socket.recv(_NO_WAIT, False)]
        except zmq.Again:
            return False
        while frames[-1].more:
            frames.append(socket.recv(0, False))
        self._readers[socket](frames)
        return True


def flush_on_close(socket: zmq.Socket) -> None:
    socket.linger = _LINGER_MILLISECONDS


def _out_of_sockets(error: zmq.ZMQError) -> JobError:
    return JobError(
        f"Cannot open a socket: {error}. Raise {byteps.BYTEPS_ZMQ_SOCKETS.name}, or the limit on open files"
    )
