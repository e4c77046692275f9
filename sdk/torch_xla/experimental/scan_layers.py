from localneuron.frontends import names as _names
from localneuron.frontends.torch.xla.loops import scan_layers

__all__ = ["scan_layers"]

_names.follow_release(globals())
