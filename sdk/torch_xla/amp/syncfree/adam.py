from localneuron.frontends.torch.xla.amp import Adam

__all__ = ["Adam"]
