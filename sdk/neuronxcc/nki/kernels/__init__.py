from localneuron.frontends.nki.library.attention import (
    allocated_fused_self_attn_for_SD_small_head_size,
    flash_attn_bwd,
    flash_fwd,
    fused_self_attn_for_SD_small_head_size,
)
from localneuron.frontends.nki.library.layers import (
    allocated_fused_rms_norm_qkv,
    resize_nearest_fixed_dma_kernel,
    select_and_scatter_kernel,
)
from neuronxcc.nki.kernels import allocated_attention, allocated_fused_linear, attention, vision

__all__ = [
    "allocated_attention",
    "allocated_fused_linear",
    "allocated_fused_rms_norm_qkv",
    "allocated_fused_self_attn_for_SD_small_head_size",
    "attention",
    "flash_attn_bwd",
    "flash_fwd",
    "fused_self_attn_for_SD_small_head_size",
    "resize_nearest_fixed_dma_kernel",
    "select_and_scatter_kernel",
    "vision",
]
