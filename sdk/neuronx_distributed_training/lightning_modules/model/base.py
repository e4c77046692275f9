from localneuron.libraries.nxd_training.unbuilt import BaseModelModule

__all__ = ["BaseModelModule"]
