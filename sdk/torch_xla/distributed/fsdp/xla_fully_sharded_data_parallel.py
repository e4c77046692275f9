from localneuron.frontends.torch.xla.distributed.fsdp_wrapper import XlaFullyShardedDataParallel

__all__ = ["XlaFullyShardedDataParallel"]
