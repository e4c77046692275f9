from localneuron.frontends.torch.xla.unbuilt import cumsum

__all__ = ["cumsum"]
