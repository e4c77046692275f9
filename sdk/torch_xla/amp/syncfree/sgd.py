from localneuron.frontends.torch.xla.syncfree import SGD

__all__ = ["SGD"]
