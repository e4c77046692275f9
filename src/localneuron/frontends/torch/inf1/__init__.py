"""`torch_neuron`, the PyTorch front end of Inf1: what it does otherwise than `torch_neuronx`."""
