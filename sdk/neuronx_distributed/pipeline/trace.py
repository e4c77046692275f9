from localneuron.libraries.nxd.pipeline import tracers as _tracers
from localneuron.libraries.nxd.pipeline.tracers import NxDTracer, TorchTracerWrapper
from localneuron.libraries.nxd.unbuilt import trace_model

__all__ = ["NxDTracer", "TorchTracerWrapper", "trace_model"]


def __getattr__(name: str) -> object:
    if name == "HFTracerWrapper":
        return _tracers.hugging_face_tracer()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
