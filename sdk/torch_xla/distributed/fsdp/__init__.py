from localneuron.frontends.torch.training.recomputation import checkpoint_module
from localneuron.frontends.torch.unbuilt import (
    XlaFullyShardedDataParallel,
    consolidate_sharded_model_checkpoints,
)
from torch_xla.distributed.fsdp import utils, wrap

__all__ = [
    "XlaFullyShardedDataParallel",
    "checkpoint_module",
    "consolidate_sharded_model_checkpoints",
    "utils",
    "wrap",
]
