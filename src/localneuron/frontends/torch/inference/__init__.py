"""The inference API of `torch_neuronx` that builds on traced modules."""
