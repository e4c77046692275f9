from localneuron.frontends.torch.inf1.placement import multicore_context, neuron_cores_context
from localneuron.frontends.torch.inference.placement import set_multicore, set_neuron_cores

__all__ = ["multicore_context", "neuron_cores_context", "set_multicore", "set_neuron_cores"]
