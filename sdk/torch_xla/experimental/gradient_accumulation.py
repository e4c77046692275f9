from localneuron.frontends.torch.unbuilt import gradient_accumulation

__all__ = ["gradient_accumulation"]
