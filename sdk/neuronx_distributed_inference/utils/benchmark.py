from localneuron.libraries.nxdi.benchmark import benchmark_sampling

__all__ = ["benchmark_sampling"]
