from localneuron.libraries.nxd.trainer import NxDModel

__all__ = ["NxDModel"]
