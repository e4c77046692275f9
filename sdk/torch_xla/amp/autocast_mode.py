from localneuron.frontends.torch.xla.amp import autocast

__all__ = ["autocast"]
