from localneuron.frontends.torch.xla.profiler import profile

__all__ = ["profile"]
