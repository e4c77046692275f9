from localneuron.frontends.torch.xla.distributed.launching import num_local_processes

__all__ = ["num_local_processes"]
