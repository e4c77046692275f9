from localneuron.frontends.torch.install import install as _install
from localneuron.versions import NXD_INFERENCE as __version__

_install()

__all__ = ["__version__"]
