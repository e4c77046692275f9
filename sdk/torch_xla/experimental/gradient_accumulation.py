from localneuron.frontends.torch.xla.loops import gradient_accumulation

__all__ = ["gradient_accumulation"]
