from localneuron.frontends.torch.training.profiler import StepTrace, Trace, start_server, trace_me
from localneuron.frontends.torch.unbuilt import start_trace, stop_trace, trace, trace_detached

__all__ = [
    "StepTrace",
    "Trace",
    "start_server",
    "start_trace",
    "stop_trace",
    "trace",
    "trace_detached",
    "trace_me",
]
