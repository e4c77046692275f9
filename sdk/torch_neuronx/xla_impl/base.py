from localneuron.frontends.torch.xla.extra_ops import xla_hlo_call

__all__ = ["xla_hlo_call"]
