from localneuron.frontends.torch.xla.unbuilt import gradient_accumulation

__all__ = ["gradient_accumulation"]
