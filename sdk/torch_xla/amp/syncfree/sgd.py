from localneuron.frontends.torch.training.syncfree import SGD

__all__ = ["SGD"]
