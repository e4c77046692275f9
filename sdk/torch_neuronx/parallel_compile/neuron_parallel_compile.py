from localneuron.cli.neuron_parallel_compile.cli import LOGGER, main

__all__ = ["LOGGER", "main"]
