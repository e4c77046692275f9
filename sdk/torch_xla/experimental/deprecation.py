from localneuron.frontends.torch.training.deprecation import deprecated, mark_deprecated

__all__ = ["deprecated", "mark_deprecated"]
