from localneuron.frontends.torch.xla.scribe.handles import xla_hlo_call

__all__ = ["xla_hlo_call"]
