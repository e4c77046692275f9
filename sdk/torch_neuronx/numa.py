from localneuron.frontends.torch.native.environment import get_numa_status

__all__ = ["get_numa_status"]
