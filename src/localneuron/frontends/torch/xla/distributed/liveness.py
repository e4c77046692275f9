"""Detect torchrun workers that exited before they joined the job, and so never had a connection to lose.

Workers on this node are looked up in `/proc`. A worker on another node opens a beacon when it imports
`torch_xla`: a socket that only listens, and that the kernel closes when the process ends.
"""

import json
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from localneuron import settings

_JOB_VARIABLES = (b"TORCHELASTIC_RUN_ID=", b"MASTER_PORT=")
_PROBE_SECONDS = 0.2

_beacon: socket.socket | None = None


def _first_environment(pid: int | str) -> set[bytes]:
    with suppress(OSError):
        return set(Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"))
    return set()


def _job_marks() -> set[bytes]:
    return {entry for entry in _first_environment("self") if entry.startswith(_JOB_VARIABLES)}


def _depth_below_launcher() -> int | None:
    """1 for a worker, and more for what it starts. None where the launcher cannot be seen."""
    marks, pid, depth = _job_marks(), os.getppid(), 1
    with suppress(OSError):
        while pid and len(marks) == len(_JOB_VARIABLES):
            if not marks <= _first_environment(pid):
                return depth
            pid, depth = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]), depth + 1
    return None


def wants_beacon() -> bool:
    """A worker's own children inherit its rank, and do not speak for it."""
    return settings.local_worker().size < settings.WORLD_SIZE.get() and _depth_below_launcher() == 1


def light_beacon(store: dist.Store, listener: socket.socket) -> None:
    global _beacon
    _beacon = listener
    os.register_at_fork(after_in_child=listener.close)
    store.set(f"beacon/{settings.RANK.get()}", json.dumps(listener.getsockname()[:2]))


def _has_gone_out(store: dist.Store, rank: int) -> bool:
    if not store.check([f"beacon/{rank}"]):
        return False
    try:
        socket.create_connection(json.loads(store.get(f"beacon/{rank}")), _PROBE_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def ended(store: dist.Store, ranks: Sequence[int]) -> list[int]:
    worker, marks = settings.local_worker(), _job_marks()
    first = settings.RANK.get() - worker.rank
    local = range(first, first + worker.size) if _depth_below_launcher() else range(0)
    environments = map(_first_environment, filter(str.isdecimal, os.listdir("/proc")))
    living = set().union(*(each for each in environments if marks <= each))
    return [r for r in ranks if (b"RANK=%d" % r not in living if r in local else _has_gone_out(store, r))]
