from localneuron.frontends.torch.training.recomputation import checkpoint_module

__all__ = ["checkpoint_module"]
