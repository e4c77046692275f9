from localneuron.frontends.torch.xla.unbuilt import scan

__all__ = ["scan"]
