from localneuron.libraries.byteps.torch.parallel import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
