from localneuron.libraries.nxd.experts import MoE

__all__ = ["MoE"]
