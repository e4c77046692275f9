from localneuron.versions import TORCH_XLA as __version__

__all__ = ["__version__"]
