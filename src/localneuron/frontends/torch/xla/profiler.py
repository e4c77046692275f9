"""`torch_neuronx.experimental.profiler` and `torch_xla.debug.profiler`.

A script can profile one of its blocks, or start a server so that another thread or process can profile it.
The server listens on loopback. A client sends it a duration, and stores the profile that comes back.
"""

import os
import shutil
import socket
import socketserver
import struct
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ContextDecorator, suppress
from pathlib import Path
from typing import Any, Self

from localneuron import settings
from localneuron.errors import HostError, InputError, LocalNeuronError, warn
from localneuron.frontends.torch.xla import steps
from localneuron.network import LOOPBACK
from localneuron.observe.profiles import capture, tensorboard
from localneuron.observe.profiles.profiler import Profiler
from localneuron.observe.profiles.trace import NO_CORE
from localneuron.settings import observing
from localneuron.settings.declare import address
from localneuron.simulations import current_events, current_simulation

_TYPES = ("operator", "trace", "system")


class Trace(ContextDecorator):
    """A named block of code, shown in the profile's framework row."""

    def __init__(self, name: str, **kwargs: Any) -> None:
        self.name, self._details = name, kwargs

    def _recreate_cm(self) -> Self:
        return type(self)(self.name, **self._details)  # A decorated function may run on several threads.

    def __enter__(self) -> Self:
        self._start, self._outer = time.time_ns(), steps.scopes.get()
        steps.scopes.set((*self._outer, str(self.name)))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        steps.scopes.set(self._outer)
        if session := current_events().observer(Profiler).session:
            step = self._details.get("step_num")
            name = str(self.name) if step is None else f"{self.name} {step}"
            session.note("framework", self._start, NO_CORE, name)


class StepTrace(Trace):
    """A `Trace` that marks a step when its block ends, so that a loader need not mark the next one."""

    def __enter__(self) -> Self:
        steps.set_tracer_marked_step(True)
        return super().__enter__()

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        steps.step_for("mark_step when exiting a profiler StepTrace region")
        super().__exit__(kind)


def trace_me(scope: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return Trace(scope)


class profile:
    """Profiles a `with` block. A "system" profile is for `neuron-profile`, the others for TensorBoard."""

    def __init__(
        self,
        port: int = 9012,
        ms_duration: int = 60000,
        neuron_tensorboard_plugin_dir: str = "logs/plugins/neuron",
        profile_type: str = "operator",
        auto_start: bool = True,
        delete_working: bool = True,
        traced_only: bool = False,
        target: str | None = None,
        output_dir: str | None = None,
    ) -> None:
        if profile_type not in _TYPES:
            raise InputError("Invalid profile_type", cause=f"{profile_type!r} is none of {', '.join(_TYPES)}")
        if not isinstance(ms_duration, int | float) or not ms_duration > 0:
            raise InputError("Invalid ms_duration", cause=f"{ms_duration!r} is not a number above 0")
        self._wanted = {"device": profile_type != "trace", "duration_ns": ms_duration * 1e6}
        self._is_system, self._starts_itself = profile_type == "system", auto_start
        self._plugin, self._output = Path(neuron_tensorboard_plugin_dir).absolute(), output_dir
        self._keeps_working = not delete_working
        self._session: capture.Session | None = None

    def __enter__(self) -> Self:
        if self._starts_itself:
            self.start()
        return self

    def start(self) -> None:
        if self._session:
            return
        profiler, instance = current_events().observer(Profiler), current_simulation().instance
        if profiler.session:
            warn(
                "The profiler is not started",
                cause=f"a profile is already being written to {profiler.session.folder}",
                fix=f"Use either {observing.RT_INSPECT_ENABLE.name} or one profiler at a time.",
            )
        elif self._is_system:
            folder = self._output or observing.RT_INSPECT_OUTPUT_DIR.get()
            self._session = profiler.start(instance, folder, **self._wanted)
        else:
            root = (
                self._plugin / "working" if self._keeps_working else tempfile.mkdtemp(prefix="localneuron-")
            )
            self._session = profiler.start(instance, root, **self._wanted)

    def __exit__(self, *_: Any) -> None:
        session, self._session, profiler = self._session, None, current_events().observer(Profiler)
        if session is None or session is not profiler.session:  # A forked child has none.
            return
        profiler.stop(session)
        if not self._is_system:
            try:
                tracks, executions = tensorboard.load(session.folder)
                tensorboard.write_xspace(self._plugin.parent, tensorboard.xspace(tracks))
                tensorboard.write_tables(self._plugin, tracks, executions)
            finally:
                if not self._keeps_working:
                    shutil.rmtree(session.folder.parent, ignore_errors=True)


class Recording:
    """A running profile, which `finish` returns in TensorBoard's XSpace format."""

    def __init__(self) -> None:
        self._root = tempfile.TemporaryDirectory(prefix="localneuron-", ignore_cleanup_errors=True)
        self._session = (
            current_events().observer(Profiler).start(current_simulation().instance, self._root.name)
        )

    def finish(self) -> bytes:
        current_events().observer(Profiler).stop(self._session)
        with self._root:
            return tensorboard.xspace(tensorboard.load(self._session.folder)[0])


_started: list[tuple[Recording, Path]] = []


def start_trace(log_dir: str | os.PathLike[str]) -> None:
    if _started:
        raise RuntimeError("Only one profile may be run at a time.")
    _started.append((Recording(), Path(log_dir, "plugins").absolute()))


def stop_trace() -> None:
    if not _started:
        raise RuntimeError("No profile started")
    recording, plugins = _started.pop()
    tensorboard.write_xspace(plugins, recording.finish())


_REQUEST, _MAGIC = struct.Struct("<8sI"), b"LNTRACE1"
_MAX_DURATION_MS = 3_600_000
_TIMEOUT_SECONDS = 60


class _Handler(socketserver.StreamRequestHandler):
    timeout = _TIMEOUT_SECONDS

    def handle(self) -> None:
        with suppress(OSError, struct.error, LocalNeuronError):  # The client names the failure.
            mark, milliseconds = _REQUEST.unpack(self.rfile.read(_REQUEST.size))
            if mark == _MAGIC:
                recording = Recording()
                time.sleep(min(milliseconds, _MAX_DURATION_MS) / 1e3)
                self.wfile.write(_MAGIC + recording.finish())


class _Listener(socketserver.TCPServer):
    allow_reuse_address = True


class Server:
    """A profiler server, which listens until the process ends."""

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
    """Profile the process at `service_addr` into `logdir`. Wait up to `timeout_s` for its server."""
    try:
        place = address(service_addr.removeprefix("grpc://"))
        if not 0 < duration_ms <= _MAX_DURATION_MS:
            raise ValueError(f"duration_ms must be from 1 to {_MAX_DURATION_MS:,}")
    except ValueError as error:
        raise InputError(f"Cannot profile {service_addr}", cause=str(error)) from None
    time.sleep(delay_ms / 1e3)
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            with socket.create_connection(place, timeout=timeout_s + duration_ms / 1e3) as connection:
                connection.sendall(_REQUEST.pack(_MAGIC, round(duration_ms)))
                answer = connection.makefile("rb").read()
            break
        except OSError as error:
            if not isinstance(error, ConnectionRefusedError) or time.monotonic() + interval_s > deadline:
                fix = "Call xp.start_server with that port in the script."
                raise HostError(f"Cannot profile {service_addr}", cause=str(error), fix=fix) from None
            time.sleep(interval_s)
    if not answer.startswith(_MAGIC):
        cause = "its process has ended, or is already capturing a profile"
        raise HostError(f"Cannot profile {service_addr}", cause=cause)
    tensorboard.write_xspace(Path(logdir, "plugins"), answer.removeprefix(_MAGIC))


def trace_detached(*args: Any, **kwargs: Any) -> None:
    threading.Thread(target=trace, args=args, kwargs=kwargs).start()
