from localneuron.frontends.libneuronxla import neuron_xla_compile, neuron_xla_wlo_compile
from localneuron.frontends.libneuronxla import wrapper_main as main

__all__ = ["main", "neuron_xla_compile", "neuron_xla_wlo_compile"]
