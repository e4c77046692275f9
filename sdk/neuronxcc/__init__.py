from localneuron.versions import NEURONX_CC as __version__

__all__ = ["__version__"]
