from localneuron.libraries.nxd_training.unbuilt import BaseDataModule

__all__ = ["BaseDataModule"]
