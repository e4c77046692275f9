from localneuron.frontends.torch.training.repeating import repeat_with_fixed_output_size
from localneuron.frontends.torch.unbuilt import flash_attention

__all__ = ["flash_attention", "repeat_with_fixed_output_size"]
