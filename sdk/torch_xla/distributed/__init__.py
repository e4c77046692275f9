from localneuron.frontends.torch.xla import legacy as _legacy
from torch_xla.distributed import spmd, xla_backend, xla_multiprocessing

__getattr__ = _legacy.on_first_use(__name__, "parallel_loader")

__all__ = ["spmd", "xla_backend", "xla_multiprocessing"]
