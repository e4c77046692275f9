from localneuron.libraries.nxd.utilities import hardware

__all__ = ["hardware"]
