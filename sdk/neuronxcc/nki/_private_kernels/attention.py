from localneuron.frontends.nki.library.attention import attention_isa_kernel

__all__ = ["attention_isa_kernel"]
