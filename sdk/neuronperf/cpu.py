from localneuron.libraries.neuronperf.pytorch import benchmark_on_cpu as benchmark

__all__ = ["benchmark"]
