from localneuron.frontends.torch.training.amp import GradScaler, autocast
from torch_xla.amp import syncfree

__all__ = ["GradScaler", "autocast", "syncfree"]
