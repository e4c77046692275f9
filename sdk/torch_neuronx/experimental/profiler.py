from localneuron.frontends.torch.unbuilt import profile

__all__ = ["profile"]
