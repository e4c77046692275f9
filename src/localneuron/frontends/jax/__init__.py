"""JAX on NeuronCores: the `neuron` platform."""
