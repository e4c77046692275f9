from localneuron.frontends.torch.training.zero import ZeroRedundancyOptimizer

__all__ = ["ZeroRedundancyOptimizer"]
