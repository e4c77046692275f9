from localneuron.libraries.nxd.operators import argmax

__all__ = ["argmax"]
