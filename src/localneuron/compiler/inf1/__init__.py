"""What is particular to `neuron-cc`, Inf1's compiler. Its passes are the same as every other chip's."""
