"""The runtime's C API in Python. Users import it as `localneuron.nrt`."""
