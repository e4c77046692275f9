from localneuron.frontends.torch.xla.recomputation import checkpoint

__all__ = ["checkpoint"]
