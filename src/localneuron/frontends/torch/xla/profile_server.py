"""`xp.start_server` and `xp.trace`: profile a running script from another thread or process.

The server listens on loopback. It is sent a duration and answers with the profile, which its client stores.
"""

import socket
import socketserver
import struct
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from localneuron import settings
from localneuron.errors import HostError, InputError, LocalNeuronError, warn
from localneuron.frontends.torch.xla.profiler import Recording
from localneuron.network import LOOPBACK
from localneuron.observe.profiles import tensorboard
from localneuron.settings.declare import address

_REQUEST, _MARK = struct.Struct("<8sI"), b"LNTRACE1"
_LONGEST_MS = 3_600_000
_PATIENCE_SECONDS = 60


class _Handler(socketserver.StreamRequestHandler):
    timeout = _PATIENCE_SECONDS

    def handle(self) -> None:
        with suppress(OSError, struct.error, LocalNeuronError):  # The client names the failure.
            mark, milliseconds = _REQUEST.unpack(self.rfile.read(_REQUEST.size))
            if mark == _MARK:
                recording = Recording()
                time.sleep(min(milliseconds, _LONGEST_MS) / 1e3)
                self.wfile.write(_MARK + recording.finish())


class _Listener(socketserver.TCPServer):
    allow_reuse_address = True


class Server:
    """It listens until the process ends."""

    def __init__(self, port: int) -> None:
        self.port = port
        try:
            listener = _Listener((LOOPBACK, port), _Handler)
        except (OSError, OverflowError) as error:
            warn(f"The profiler cannot listen on port {port}", cause=str(error), fix="Choose another port.")
            return
        self.port = listener.server_address[1]
        threading.Thread(target=listener.serve_forever, args=(60,), daemon=True, name="profiler").start()


_servers: dict[int, Server] = {}


def start_server(port: int, only_on_master: bool = True) -> Server | None:
    if only_on_master and settings.local_worker().rank:
        return None
    if port not in _servers:
        _servers[port] = Server(port)
    return _servers[port]


def trace(
    service_addr: str,
    logdir: str,
    duration_ms: float = 1000,
    num_tracing_attempts: int = 3,
    host_tracer_level: int = 2,
    device_tracer_level: int = 1,
    delay_ms: int = 0,
    timeout_s: int = 120,
    interval_s: int = 5,
) -> None:
    """Waits up to `timeout_s` for the server to start."""
    try:
        place = address(service_addr.removeprefix("grpc://"))
        if not 0 < duration_ms <= _LONGEST_MS:
            raise ValueError(f"duration_ms must be from 1 to {_LONGEST_MS:,}")
    except ValueError as error:
        raise InputError(f"Cannot profile {service_addr}", cause=str(error)) from None
    time.sleep(delay_ms / 1e3)
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            with socket.create_connection(place, timeout=timeout_s + duration_ms / 1e3) as connection:
                connection.sendall(_REQUEST.pack(_MARK, round(duration_ms)))
                answer = connection.makefile("rb").read()
            break
        except OSError as error:
            if not isinstance(error, ConnectionRefusedError) or time.monotonic() + interval_s > deadline:
                fix = "Call xp.start_server with that port in the script."
                raise HostError(f"Cannot profile {service_addr}", cause=str(error), fix=fix) from None
            time.sleep(interval_s)
    if not answer.startswith(_MARK):
        cause = "its process has ended, or is already capturing a profile"
        raise HostError(f"Cannot profile {service_addr}", cause=cause)
    tensorboard.write_xspace(Path(logdir, "plugins"), answer.removeprefix(_MARK))


def trace_detached(*args: Any, **kwargs: Any) -> None:
    threading.Thread(target=trace, args=args, kwargs=kwargs).start()
