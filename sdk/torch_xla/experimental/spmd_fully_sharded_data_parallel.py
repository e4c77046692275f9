from localneuron.frontends.torch.xla.unbuilt import SpmdFullyShardedDataParallel

__all__ = ["SpmdFullyShardedDataParallel"]
