from localneuron.frontends.torch.install import install as _install
from localneuron.frontends.torch.tracing.trace import trace
from localneuron.versions import TORCH_NEURONX as __version__

_install()

__all__ = ["__version__", "trace"]
