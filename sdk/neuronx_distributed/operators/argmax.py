from localneuron.libraries.nxd.vocab_parallel import argmax

__all__ = ["argmax"]
