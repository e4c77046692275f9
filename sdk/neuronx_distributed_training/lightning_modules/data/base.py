from localneuron.libraries.nxd.unbuilt import BaseDataModule

__all__ = ["BaseDataModule"]
