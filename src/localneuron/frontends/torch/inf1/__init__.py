"""`torch_neuron`, the PyTorch front end of Inf1. It reuses `inference` wherever the two SDKs agree."""
