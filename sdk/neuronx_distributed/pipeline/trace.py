from localneuron.libraries.nxd.unbuilt import HFTracerWrapper, NxDTracer

__all__ = ["HFTracerWrapper", "NxDTracer"]
