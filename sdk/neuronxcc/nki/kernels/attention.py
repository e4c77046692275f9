from localneuron.frontends.nki.library.attention import (
    FlashConfig,
    attention_isa_kernel,
    flash_attn_bwd,
    flash_fwd,
    fused_self_attn_for_SD_small_head_size,
)

__all__ = [
    "FlashConfig",
    "attention_isa_kernel",
    "flash_attn_bwd",
    "flash_fwd",
    "fused_self_attn_for_SD_small_head_size",
]
