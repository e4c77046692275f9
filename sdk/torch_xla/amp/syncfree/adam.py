from localneuron.frontends.torch.xla.syncfree import Adam

__all__ = ["Adam"]
