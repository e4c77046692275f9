from localneuron.frontends.torch.training.profile_server import start_server, trace, trace_detached
from localneuron.frontends.torch.training.profiler import StepTrace, Trace, start_trace, stop_trace, trace_me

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
