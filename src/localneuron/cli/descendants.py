"""Watch a checked command's processes, to find those that keep no journal or that outlive it."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from localneuron import settings

_PERIOD_SECONDS = 0.25  # Less than it takes to load the simulator and to compile a graph.
_SIMULATOR = b"/jaxlib/"  # Every front end loads it.
_FORKED = 0x40  # The kernel's PF_FORKNOEXEC.


def _keeps_no_journal(process: psutil.Process) -> bool:
    """Return whether a process uses the simulator without the journal's variable, as after `env -i`."""
    flags = int(Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()[6])
    # A fork has its parent's journal. A process that sets its title blanks its variables.
    variables = Path(f"/proc/{process.pid}/environ").read_bytes()
    if flags & _FORKED or variables.endswith(b"\0\0") or settings.JOURNAL.name.encode() in variables:
        return False
    return _SIMULATOR in Path(f"/proc/{process.pid}/maps").read_bytes()


class Descendants:
    def __init__(self) -> None:
        self.unwatched: set[int] = set()  # Their pids.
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

    def running(self) -> set[int]:
        pids = set()
        for process in self._seen:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    pids.add(process.pid)
        return pids
