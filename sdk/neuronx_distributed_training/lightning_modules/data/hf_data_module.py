from localneuron.libraries.nxd.unbuilt import HFDataModule

__all__ = ["HFDataModule"]
