from localneuron.frontends.torch.xla.unsupported import fori_loop, while_loop

__all__ = ["fori_loop", "while_loop"]
