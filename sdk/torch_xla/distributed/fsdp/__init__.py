from localneuron.frontends.torch.training.distributed.fsdp.checkpoints import (
    consolidate_sharded_model_checkpoints,
    consolidate_sharded_state_dicts,
)
from localneuron.frontends.torch.training.distributed.fsdp.wrapper import XlaFullyShardedDataParallel
from localneuron.frontends.torch.training.recomputation import checkpoint_module
from torch_xla.distributed.fsdp import utils, wrap

__all__ = [
    "XlaFullyShardedDataParallel",
    "checkpoint_module",
    "consolidate_sharded_model_checkpoints",
    "consolidate_sharded_state_dicts",
    "utils",
    "wrap",
]
