from localneuron.frontends.nki.library.layers import matmul_o_proj

__all__ = ["matmul_o_proj"]
