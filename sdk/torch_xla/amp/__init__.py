from localneuron.frontends import names as _names
from localneuron.frontends.torch.xla.amp import GradScaler, autocast
from torch_xla.amp import autocast_mode, syncfree

__all__ = ["GradScaler", "autocast", "autocast_mode", "syncfree"]

if _names.exists(f"{__name__}.grad_scaler"):
    from torch_xla.amp import grad_scaler  # noqa: F401

_names.follow_release(globals())
