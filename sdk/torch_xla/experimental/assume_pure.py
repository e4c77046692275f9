from localneuron.frontends.torch.xla.unbuilt import assume_pure

__all__ = ["assume_pure"]
