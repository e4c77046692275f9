from localneuron.libraries.nxd.layers import LayerNorm

__all__ = ["LayerNorm"]
