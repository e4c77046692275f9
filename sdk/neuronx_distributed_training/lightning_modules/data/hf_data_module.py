from localneuron.libraries.nxd_training.unbuilt import HFDataModule

__all__ = ["HFDataModule"]
