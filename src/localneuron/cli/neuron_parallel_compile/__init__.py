"""`neuron_parallel_compile`: collect a script's graphs in a trial run, and compile them side by side."""
