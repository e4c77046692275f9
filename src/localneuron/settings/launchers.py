"""The variables by which a launcher tells each process its place in a job."""

from typing import NamedTuple

from localneuron.errors import SettingError
from localneuron.settings.declare import Setting, address, free_text, port, positive, switch, whole

WORLD_SIZE = Setting(
    "WORLD_SIZE", positive, "a number of workers", 1, "Set by `torchrun`. It is `xr.world_size()`."
)
RANK = Setting("RANK", whole, "a worker's number", 0, "Set by `torchrun`. It is `xr.global_ordinal()`.")
LOCAL_RANK = Setting(
    "LOCAL_RANK",
    lambda text: 0 if text == "-1" else whole(text),  # Hugging Face's word for no launcher.
    "a worker's number on its node",
    0,
    "Set by `torchrun`. It is `xr.local_ordinal()`.",
)
LOCAL_WORLD_SIZE = Setting(
    "LOCAL_WORLD_SIZE", positive, "a number of workers", 1, "Set by `torchrun`. The workers on this node."
)
GROUP_RANK = Setting[int | None](
    "GROUP_RANK", whole, "a node number", None, "Set by `torchrun`. Each node is an instance of its own."
)
DMLC_WORKER_ID = Setting[int | None](
    "DMLC_WORKER_ID", whole, "a node number", None, "The node, when `GROUP_RANK` is unset."
)
BYTEPS_LOCAL_RANK = Setting[int | None](
    "BYTEPS_LOCAL_RANK", whole, "a process's number on its worker", None, "Set by `bpslaunch`."
)
BYTEPS_LOCAL_SIZE = Setting[int | None](
    "BYTEPS_LOCAL_SIZE", positive, "a number of processes", None, "Set by `bpslaunch`. Those of this worker."
)
MASTER_ADDR = free_text(
    "MASTER_ADDR", "a host", "Set by `torchrun`. The host of its store, or else that of rank 0."
)
MASTER_PORT = Setting[int | None]("MASTER_PORT", port, "a port", None, "Set by `torchrun`. Its store's port.")
USE_AGENT_STORE = switch(
    "TORCHELASTIC_USE_AGENT_STORE", "Set by `torchrun` if its workers may use its store."
)
RESTART_COUNT = Setting(
    "TORCHELASTIC_RESTART_COUNT", whole, "a whole number", 0, "Set by `torchrun`. Each restart is a new job."
)
RT_ROOT_COMM_ID = Setting[tuple[str, int] | None](
    "NEURON_RT_ROOT_COMM_ID",
    address,
    "HOST:PORT, with a free port of rank 0's host",
    None,
    "Where rank 0 listens for the others. Unset, ranks meet in `torchrun`'s store, or else on port 62182.",
)


class LocalWorker(NamedTuple):
    rank: int
    size: int


def local_worker() -> LocalWorker:
    """This process's place among the workers of its node, by whichever launcher started it."""
    for rank, size in ((LOCAL_RANK, LOCAL_WORLD_SIZE), (BYTEPS_LOCAL_RANK, BYTEPS_LOCAL_SIZE)):
        worker = LocalWorker(rank.get() or 0, size.get() or 1)
        if worker.size > 1:
            if worker.rank >= worker.size:
                raise SettingError(
                    f"Invalid value for {rank.name}: '{worker.rank}'",
                    cause=f"{size.name} is {worker.size}",
                    fix=f"Number the workers from 0 to {worker.size - 1}.",
                )
            return worker
    return LocalWorker(0, 1)
