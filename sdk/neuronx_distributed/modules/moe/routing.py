from localneuron.libraries.nxd.moe import RouterBase, RouterSinkhorn, RouterTopK

__all__ = ["RouterBase", "RouterSinkhorn", "RouterTopK"]
