from localneuron.frontends.nki.library.layers import allocated_fused_rms_norm_qkv

__all__ = ["allocated_fused_rms_norm_qkv"]
