from localneuron.frontends.torch.xla.profiler import (
    StepTrace,
    Trace,
    start_server,
    start_trace,
    stop_trace,
    trace,
    trace_detached,
    trace_me,
)

__all__ = [
    "StepTrace",
    "Trace",
    "get_tracer_marked_step",
    "set_tracer_marked_step",
    "start_server",
    "start_trace",
    "stop_trace",
    "trace",
    "trace_detached",
    "trace_me",
]
from localneuron.frontends.torch.xla.steps import get_tracer_marked_step, set_tracer_marked_step
