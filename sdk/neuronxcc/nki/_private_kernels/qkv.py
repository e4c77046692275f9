from localneuron.frontends.torch.xla.fused_kernels import rmsnorm_qkv_isa_kernel

__all__ = ["rmsnorm_qkv_isa_kernel"]
