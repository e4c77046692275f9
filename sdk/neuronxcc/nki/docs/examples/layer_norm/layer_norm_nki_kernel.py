from localneuron.frontends.nki.library.layers import nki_layernorm_kernel_v1 as nki_layer_norm_kernel_v1
from localneuron.frontends.nki.library.layers import nki_layernorm_kernel_v2 as nki_layer_norm_kernel_v2

__all__ = ["nki_layer_norm_kernel_v1", "nki_layer_norm_kernel_v2"]
