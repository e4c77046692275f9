"""`neuron-top`: the cores, the memory and the models of the running processes, live."""
