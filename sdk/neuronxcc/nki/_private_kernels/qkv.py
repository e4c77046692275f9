from localneuron.frontends.torch.xla.unbuilt import rmsnorm_qkv_isa_kernel

__all__ = ["rmsnorm_qkv_isa_kernel"]
