from localneuron.libraries.nxd.unbuilt import BaseModelModule

__all__ = ["BaseModelModule"]
