"""Names that NxD's example models import at the top, and use only when an option asks for them."""

from localneuron.frontends.torch.unbuilt import unbuilt

_KERNELS, _CAUSE = "neuronx_distributed.kernels", "turn the model's option for this kernel off"

nki_flash_attn_func = unbuilt(f"{_KERNELS}.flash_attn.nki_flash_attn_func", _CAUSE)
nki_ring_attn_func = unbuilt(f"{_KERNELS}.ring_attention_kernel.nki_ring_attn_func", _CAUSE)
