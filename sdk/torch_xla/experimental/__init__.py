from localneuron.frontends.torch.xla.steps import eager_mode, eager_mode_context, is_eager_mode
from torch_xla.experimental import eager

__all__ = ["eager", "eager_mode", "eager_mode_context", "is_eager_mode"]
