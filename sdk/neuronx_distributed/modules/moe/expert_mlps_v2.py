from localneuron.libraries.nxd.unbuilt import ExpertMLPsV2

__all__ = ["ExpertMLPsV2"]
