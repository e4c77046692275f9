from localneuron.frontends.libneuronxla import neuron_xla_compile, neuron_xla_wlo_compile

__all__ = ["neuron_xla_compile", "neuron_xla_wlo_compile"]
