from localneuron.cli.neuron_parallel_compile.cli import LOGGER, get_hlos_from_run_log, main

__all__ = ["LOGGER", "get_hlos_from_run_log", "main"]
