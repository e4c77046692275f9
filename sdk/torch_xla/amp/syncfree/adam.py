from localneuron.frontends.torch.training.syncfree import Adam

__all__ = ["Adam"]
