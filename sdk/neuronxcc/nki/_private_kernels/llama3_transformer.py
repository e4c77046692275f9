from localneuron.frontends.torch.xla.unbuilt import matmul_o_proj

__all__ = ["matmul_o_proj"]
