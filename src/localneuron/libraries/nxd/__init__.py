"""NxD Core: tensor, pipeline and data parallelism for PyTorch modules."""

__version__ = "0.13.14393+localneuron"
