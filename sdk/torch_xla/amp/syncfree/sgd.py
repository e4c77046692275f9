from localneuron.frontends.torch.xla.amp import SGD

__all__ = ["SGD"]
