from localneuron.frontends.torch.training.distributed.launching import run_multiprocess

__all__ = ["run_multiprocess"]
