from localneuron.frontends.nki.library.layers import nki_layernorm_kernel_v1, nki_layernorm_kernel_v2

__all__ = ["nki_layernorm_kernel_v1", "nki_layernorm_kernel_v2"]
