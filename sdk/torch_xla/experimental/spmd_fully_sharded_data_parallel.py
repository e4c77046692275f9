from localneuron.frontends.torch.unbuilt import SpmdFullyShardedDataParallel

__all__ = ["SpmdFullyShardedDataParallel"]
