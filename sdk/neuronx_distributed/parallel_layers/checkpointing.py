from localneuron.libraries.nxd.checkpoints.untagged import load, save

__all__ = ["load", "save"]
