from localneuron.frontends.torch.xla.distributed.fsdp_checkpoints import (
    consolidate_sharded_model_checkpoints,
    consolidate_sharded_state_dicts,
)

__all__ = ["consolidate_sharded_model_checkpoints", "consolidate_sharded_state_dicts"]
