from localneuron.frontends.nki.toplevel.typing import mutable_tensor, tensor

__all__ = ["mutable_tensor", "tensor"]
