from localneuron.libraries.nxd.attention import nki_ring_attn_func

__all__ = ["nki_ring_attn_func"]
