from localneuron.frontends.torch.unbuilt import XlaFullyShardedDataParallelMiCS

__all__ = ["XlaFullyShardedDataParallelMiCS"]
