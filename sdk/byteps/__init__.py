from localneuron.versions import BYTEPS as __version__

__all__ = ["__version__"]
