from localneuron.frontends.torch.training.distributed.data_parallel import Context, DataParallel

__all__ = ["Context", "DataParallel"]
