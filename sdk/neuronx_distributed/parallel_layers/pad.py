from localneuron.libraries.nxd.padding import get_number_of_extra_heads, pad_model

__all__ = ["get_number_of_extra_heads", "pad_model"]
