from localneuron.frontends import names as _names
from localneuron.frontends.torch.xla.loops import scan

__all__ = ["scan"]

_names.follow_release(globals())
