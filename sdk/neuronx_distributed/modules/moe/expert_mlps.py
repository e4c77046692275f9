from localneuron.libraries.nxd.experts import ExpertMLPs

__all__ = ["ExpertMLPs"]
