"""`nki.typing`: annotations for a kernel's parameters."""

from localneuron.frontends.nki.toplevel.tensors import NkiTensor

tensor = mutable_tensor = NkiTensor
