from localneuron.frontends.torch.inference.placement import (
    async_load,
    dynamic_batch,
    lazy_load,
    move_trace_to_device,
)
from localneuron.frontends.torch.inference.weights import replace_weights
from localneuron.frontends.torch.trace import trace

__all__ = ["async_load", "dynamic_batch", "lazy_load", "move_trace_to_device", "replace_weights", "trace"]
