from localneuron.libraries.nxd.checkpoints.saving import (
    finalize_checkpoint,
    has_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from localneuron.libraries.nxd.trainer import (
    initialize_parallel_model,
    initialize_parallel_optimizer,
    neuronx_distributed_config,
)
from neuronx_distributed.trainer import checkpoint, model, optimizer, trainer

__all__ = [
    "checkpoint",
    "finalize_checkpoint",
    "has_checkpoint",
    "initialize_parallel_model",
    "initialize_parallel_optimizer",
    "load_checkpoint",
    "model",
    "neuronx_distributed_config",
    "optimizer",
    "save_checkpoint",
    "trainer",
]
