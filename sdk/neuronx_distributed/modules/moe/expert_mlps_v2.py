from localneuron.libraries.nxd.experts import ExpertMLPsV2

__all__ = ["ExpertMLPsV2"]
