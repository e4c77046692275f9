from localneuron.frontends.torch.xla.unbuilt import fori_loop, while_loop

__all__ = ["fori_loop", "while_loop"]
