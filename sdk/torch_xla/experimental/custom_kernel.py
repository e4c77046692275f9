from localneuron.frontends.torch.xla.extra_ops import repeat_with_fixed_output_size
from localneuron.frontends.torch.xla.unbuilt import flash_attention

__all__ = ["flash_attention", "repeat_with_fixed_output_size"]
