from localneuron.frontends.torch.xla.distributed.fsdp_checkpoints import (
    consolidate_sharded_model_checkpoints,
    consolidate_sharded_state_dicts,
)
from localneuron.frontends.torch.xla.distributed.fsdp_wrapper import XlaFullyShardedDataParallel
from localneuron.frontends.torch.xla.recomputation import checkpoint_module
from torch_xla.distributed.fsdp import state_dict_utils, utils, wrap, xla_fully_sharded_data_parallel

__all__ = [
    "XlaFullyShardedDataParallel",
    "checkpoint_module",
    "consolidate_sharded_model_checkpoints",
    "consolidate_sharded_state_dicts",
    "state_dict_utils",
    "utils",
    "wrap",
    "xla_fully_sharded_data_parallel",
]
