from localneuron.frontends.torch.inference.data_parallel import DataParallel

__all__ = ["DataParallel"]
