from localneuron.frontends.torch.xla.unsupported import SpmdFullyShardedDataParallel

__all__ = ["SpmdFullyShardedDataParallel"]
