from localneuron.libraries.nxd.unbuilt import ExpertMLPs

__all__ = ["ExpertMLPs"]
