"""`neuron-explorer` and `neuron-profile`: capture a NEFF's profile or a command's, and view either."""
