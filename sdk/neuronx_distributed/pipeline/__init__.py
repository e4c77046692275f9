from localneuron.libraries.nxd.pipeline.model import NxDPPModel

__all__ = ["NxDPPModel"]
