from byteps.tensorflow import compression, ops
from localneuron.libraries.byteps.tensorflow.ops import (
    Adasum,
    Average,
    BroadcastGlobalVariablesHook,
    Compression,
    Sum,
    broadcast,
    broadcast_global_variables,
    broadcast_variables,
    push_pull,
)
from localneuron.libraries.byteps.tensorflow.optimizers import DistributedGradientTape, DistributedOptimizer
from localneuron.libraries.byteps.worker.basics import (
    get_pushpull_speed,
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
    "Adasum",
    "Average",
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "Sum",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_variables",
    "compression",
    "get_pushpull_speed",
    "init",
    "local_rank",
    "local_size",
    "ops",
    "push_pull",
    "rank",
    "resume",
    "shutdown",
    "size",
    "suspend",
]
