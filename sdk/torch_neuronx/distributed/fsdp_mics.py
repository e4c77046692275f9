from localneuron.frontends.torch.xla.unbuilt import XlaFullyShardedDataParallelMiCS

__all__ = ["XlaFullyShardedDataParallelMiCS"]
