from localneuron.libraries.nxd.unbuilt import MoE

__all__ = ["MoE"]
