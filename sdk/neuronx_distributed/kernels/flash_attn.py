from localneuron.libraries.nxd.unbuilt import nki_flash_attn_func

__all__ = ["nki_flash_attn_func"]
