from localneuron.frontends.torch.unbuilt import scan

__all__ = ["scan"]
