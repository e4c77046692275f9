"""`neuron-cc`, the compiler of Inf1: its flags and its lists. The passes are those of every target."""
