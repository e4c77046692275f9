from localneuron.frontends.torch.xla.distributed.data_parallel import Context, DataParallel

__all__ = ["Context", "DataParallel"]
