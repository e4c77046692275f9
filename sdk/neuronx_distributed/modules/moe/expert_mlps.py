from localneuron.libraries.nxd.moe import ExpertMLPs

__all__ = ["ExpertMLPs"]
