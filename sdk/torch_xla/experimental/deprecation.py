from localneuron.frontends.torch.xla.deprecation import deprecated, mark_deprecated

__all__ = ["deprecated", "mark_deprecated"]
