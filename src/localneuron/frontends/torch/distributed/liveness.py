"""Detect torchrun workers that exited before they joined the job, and so never had a connection to lose.

Workers on this node are found by their variables. One on another node opens a beacon when it imports
`torch_xla`: a socket that only listens, and that the kernel closes when the process ends.
"""

import json
import os
import socket
from collections.abc import Sequence
from contextlib import suppress

import psutil
import torch.distributed as dist

from localneuron import events, settings, system
from localneuron.simulations import current_events

_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "MASTER_PORT")
_PROBE_SECONDS = 0.2


def _job_variables() -> set[tuple[str, str]]:
    return {entry for entry in system.initial_environment(os.getpid()).items() if entry[0] in _JOB_VARIABLES}


def _depth_below_launcher() -> int | None:
    """Return 1 in a worker, more in its descendants, and None if the launcher is not visible."""
    variables, pid, depth = _job_variables(), os.getppid(), 1
    with suppress(psutil.Error, OSError):
        while pid and len(variables) == len(_JOB_VARIABLES):
            if not variables <= system.initial_environment(pid).items():
                return depth
            pid, depth = psutil.Process(pid).ppid(), depth + 1
    return None


def needs_beacon() -> bool:
    """Whether this is a worker of a multi-node job. Its children inherit its rank, but need no beacon."""
    return settings.local_worker().size < settings.WORLD_SIZE.get() and _depth_below_launcher() == 1


def publish_beacon(store: dist.Store, listener: socket.socket) -> None:
    """Publish the listener's address. The subscription keeps it open until the process ends."""
    current_events().subscribe(lambda _: listener.close(), events.Forked)
    store.set(f"beacon/{settings.RANK.get()}", json.dumps(listener.getsockname()[:2]))


def _beacon_is_closed(store: dist.Store, rank: int) -> bool:
    if not store.check([f"beacon/{rank}"]):
        return False
    try:
        socket.create_connection(json.loads(store.get(f"beacon/{rank}")), _PROBE_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def exited_ranks(store: dist.Store, ranks: Sequence[int]) -> list[int]:
    worker, variables = settings.local_worker(), _job_variables()
    first = settings.RANK.get() - worker.rank
    local = range(first, first + worker.size) if _depth_below_launcher() else range(0)
    living = {each.get("RANK") for each in system.other_environments() if variables <= each.items()}
    living.add(str(settings.RANK.get()))
    return [r for r in ranks if (str(r) not in living if r in local else _beacon_is_closed(store, r))]
