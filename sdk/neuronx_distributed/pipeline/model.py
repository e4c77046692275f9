from localneuron.libraries.nxd.pipeline.model import NxDPPModel
from localneuron.libraries.nxd.unbuilt import trace_model

__all__ = ["NxDPPModel", "trace_model"]
