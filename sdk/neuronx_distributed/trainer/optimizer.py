from localneuron.libraries.nxd.optimizers import NxDOptimizer

__all__ = ["NxDOptimizer"]
