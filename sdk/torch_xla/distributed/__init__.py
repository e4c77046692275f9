from localneuron.frontends.torch.xla import deprecation as _deprecation
from torch_xla.distributed import spmd, xla_backend, xla_multiprocessing

__getattr__ = _deprecation.on_first_use(__name__, "parallel_loader")

__all__ = ["spmd", "xla_backend", "xla_multiprocessing"]
