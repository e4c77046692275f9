from localneuron.frontends.torch.xla import deprecation as _deprecation
from torch_xla.utils import buffer_donor_context, dlpack, utils

__getattr__ = _deprecation.on_first_use(__name__, "checkpoint", "serialization")


__all__ = ["buffer_donor_context", "dlpack", "utils"]
