from localneuron.cli.neuron_cc_wrapper import main
from localneuron.frontends.libneuronxla import neuron_xla_compile, neuron_xla_wlo_compile

__all__ = ["main", "neuron_xla_compile", "neuron_xla_wlo_compile"]
