from localneuron.libraries.nxd.optimizers import NeuronZero1Optimizer

__all__ = ["NeuronZero1Optimizer"]
