from localneuron.libraries.nxd.flash_attention import nki_flash_attn_func

__all__ = ["nki_flash_attn_func"]
