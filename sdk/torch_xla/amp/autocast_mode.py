from localneuron.frontends.torch.training.amp import autocast

__all__ = ["autocast"]
