from localneuron.frontends.torch.xla.distributed.launching import run_multiprocess

__all__ = ["run_multiprocess"]
