from localneuron.frontends.torch.xla.loaders import Context, DataParallel

__all__ = ["Context", "DataParallel"]
