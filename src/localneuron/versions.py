"""Our version, and those of the Neuron 2.24 parts that we stand in for."""

LOCALNEURON = "0.1.0"

SDK = "2.24"
NEURONX_CC = "2.19.8089.0+localneuron"
RUNTIME = "2.26.42.0"
DRIVER = "2.22.2.0"
TOOLS = "2.24.54.0"
TORCH_NEURONX = "2.7.0.2.8.6734+localneuron"
TORCH_XLA = "2.7.0+localneuron"
LIBNEURONXLA = "2.2.4410.0+localneuron"
BYTEPS = "0.2.5"
