from localneuron.frontends.torch.xla.fused_kernels import mlp_fused_add_isa_kernel, mlp_isa_kernel

__all__ = ["mlp_fused_add_isa_kernel", "mlp_isa_kernel"]
