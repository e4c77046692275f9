from localneuron.libraries.nxd.moe import MoE

__all__ = ["MoE"]
