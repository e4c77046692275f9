from localneuron.frontends.torch.xla.distributed.fsdp.wrapper import XlaFullyShardedDataParallel

__all__ = ["XlaFullyShardedDataParallel"]
