from localneuron.frontends.torch.unbuilt import ZeroRedundancyOptimizer

__all__ = ["ZeroRedundancyOptimizer"]
