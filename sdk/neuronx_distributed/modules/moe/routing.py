from localneuron.libraries.nxd.routing import RouterBase, RouterSinkhorn, RouterTopK

__all__ = ["RouterBase", "RouterSinkhorn", "RouterTopK"]
