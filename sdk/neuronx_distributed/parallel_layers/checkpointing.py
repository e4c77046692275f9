from localneuron.libraries.nxd.checkpoints.older import load, save

__all__ = ["load", "save"]
