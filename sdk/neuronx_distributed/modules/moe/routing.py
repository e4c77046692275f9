from localneuron.libraries.nxd.unbuilt import RouterSinkhorn, RouterTopK

__all__ = ["RouterSinkhorn", "RouterTopK"]
