"""NxD Core: tensor, pipeline and data parallelism for PyTorch modules."""

from localneuron.targets import releases

__version__ = releases.selected().nxd
