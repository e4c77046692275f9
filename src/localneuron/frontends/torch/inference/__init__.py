"""The rest of `torch_neuronx`'s inference API, which builds on traced modules."""
