from localneuron.libraries.nxdi.unbuilt import pad_tensor

__all__ = ["pad_tensor"]
