from localneuron.frontends.torch.training.distributed.fsdp.wrapper import XlaFullyShardedDataParallel

__all__ = ["XlaFullyShardedDataParallel"]
