from localneuron.libraries.nxdi.helpers import pad_tensor, unpad_tensor

__all__ = ["pad_tensor", "unpad_tensor"]
