from localneuron.libraries.nxd.operators import topk

__all__ = ["topk"]
