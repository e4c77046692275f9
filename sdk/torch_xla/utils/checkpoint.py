from localneuron.frontends.torch.training.recomputation import checkpoint

__all__ = ["checkpoint"]
