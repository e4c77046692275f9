"""Watch a checked command's processes, to find those that serve, keep no journal or outlive it."""

import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from localneuron import settings
from localneuron.device import core_table

_PERIOD_SECONDS = 0.25  # Less than it takes to load the simulator and to compile a graph.
_SIMULATOR = b"/jaxlib/"  # Every front end loads it.
_FORKED = 0x40  # The kernel's PF_FORKNOEXEC.
_TORCH_LISTENERS = "pt_tcpstore", "gloo_tcp_loop"  # Each thread of these names has a port of its own.
_TORCH_PORTS = "29400", "29500"
_FIRST_PICKED_PORT = 32768


def _listens(process: psutil.Process) -> bool:
    """Return whether a process listens on a TCP port, other than those of `torch.distributed`."""
    ports = [each.laddr.port for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
    if not ports:
        return False
    if not os.path.isdir(threads := f"/proc/{process.pid}/task"):
        # Ranks listen on their master's port, and on ports that the system picks.
        masters = {*_TORCH_PORTS, process.environ().get("MASTER_PORT")}
        return any(port < _FIRST_PICKED_PORT and str(port) not in masters for port in ports)
    names = (path.read_text(errors="replace") for path in Path(threads).glob("*/comm"))
    return len(ports) > sum(name.startswith(_TORCH_LISTENERS) for name in names)


def _keeps_no_journal(process: psutil.Process) -> bool:
    """Return whether a process uses the simulator without the journal's variable, as after `env -i`."""
    if not os.path.isdir(f"/proc/{process.pid}"):
        if settings.JOURNAL.name in process.environ():
            return False
        return any(Path(file.path).name == core_table.FILE_NAME for file in process.open_files())
    flags = int(Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()[6])
    # A fork has its parent's journal. A process that sets its title blanks its variables.
    variables = Path(f"/proc/{process.pid}/environ").read_bytes()
    if flags & _FORKED or variables.endswith(b"\0\0") or settings.JOURNAL.name.encode() in variables:
        return False
    return _SIMULATOR in Path(f"/proc/{process.pid}/maps").read_bytes()


class Descendants:
    def __init__(self) -> None:
        self.unwatched: set[int] = set()  # Their pids.
        self.has_listened = False
        self.stopped_at: float | None = None  # When the command was first asked to stop.
        self._seen: set[psutil.Process] = set()
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._has_ended.wait(_PERIOD_SECONDS):
            children = psutil.Process().children(recursive=True)
            self._seen = {each for each in self._seen.difference(children) if each.is_running()}.union(
                children
            )
            for process in children:
                with suppress(psutil.Error, OSError):  # It may end at any moment.
                    if _keeps_no_journal(process):
                        self.unwatched.add(process.pid)
            self._look_for_listener(children)

    def _look_for_listener(self, processes: list[psutil.Process]) -> None:
        for process in processes:
            with suppress(psutil.Error, OSError):
                if not self.has_listened and _listens(process):
                    self.has_listened = True

    def on_signal(self, number: int) -> None:
        if number in (signal.SIGINT, signal.SIGTERM) and self.stopped_at is None:
            self.stopped_at = time.time()
            self._look_for_listener(psutil.Process().children(recursive=True))

    def running(self) -> set[int]:
        pids = set()
        for process in self._seen:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    pids.add(process.pid)
        return pids
