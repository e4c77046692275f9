from localneuron.ps.torch.parallel import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
