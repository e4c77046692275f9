from localneuron.frontends import names as _names
from localneuron.frontends.torch.inference.placement import (
    multicore_context,
    neuron_cores_context,
    set_multicore,
    set_neuron_cores,
)

__all__ = ["multicore_context", "neuron_cores_context", "set_multicore", "set_neuron_cores"]

_names.follow_release(globals())
