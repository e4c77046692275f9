from localneuron.frontends.torch.xla import legacy as _legacy
from torch_xla.utils import buffer_donor_context, dlpack, utils

__getattr__ = _legacy.on_first_use(__name__, "checkpoint", "serialization")


__all__ = ["buffer_donor_context", "dlpack", "utils"]
