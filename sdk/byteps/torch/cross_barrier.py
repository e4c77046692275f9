from localneuron.libraries.byteps.torch.broadcast import (
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from localneuron.libraries.byteps.torch.compression import Compression
from localneuron.libraries.byteps.torch.cross_barrier import CrossBarrier
from localneuron.libraries.byteps.torch.ops import (
    poll,
    push_pull,
    push_pull_async,
    push_pull_async_inplace,
    push_pull_inplace,
    synchronize,
)
from localneuron.libraries.byteps.torch.ops import push_pull_async_inplace as byteps_push_pull
from localneuron.libraries.byteps.torch.optimizer import DistributedOptimizer
from localneuron.libraries.byteps.worker.basics import (
    declare,
    init,
    local_rank,
    local_size,
    rank,
    resume,
    shutdown,
    size,
    suspend,
)

__all__ = [
    "Compression",
    "CrossBarrier",
    "DistributedOptimizer",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "byteps_push_pull",
    "declare",
    "init",
    "local_rank",
    "local_size",
    "poll",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_inplace",
    "rank",
    "resume",
    "shutdown",
    "size",
    "suspend",
    "synchronize",
]
