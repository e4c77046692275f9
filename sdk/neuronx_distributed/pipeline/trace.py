from localneuron.libraries.nxd.unbuilt import HFTracerWrapper, NxDTracer, trace_model

__all__ = ["HFTracerWrapper", "NxDTracer", "trace_model"]
