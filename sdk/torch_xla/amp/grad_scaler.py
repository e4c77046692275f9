from localneuron.frontends import names as _names
from localneuron.frontends.torch.xla.amp import GradScaler

__all__ = ["GradScaler"]

_names.require_module(__name__)
