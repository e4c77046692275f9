from localneuron.frontends.torch.xla.amp import GradScaler, autocast
from torch_xla.amp import autocast_mode, grad_scaler, syncfree

__all__ = ["GradScaler", "autocast", "autocast_mode", "grad_scaler", "syncfree"]
