from localneuron.frontends.torch.training.profiler import profile

__all__ = ["profile"]
