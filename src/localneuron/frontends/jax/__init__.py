"""JAX on NeuronCores: the `neuron` platform."""

PLATFORM = "neuron"
