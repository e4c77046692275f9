from localneuron.libraries.nxd.moe import ExpertMLPs, MoE
from localneuron.libraries.nxd.routing import RouterBase, RouterSinkhorn, RouterTopK, load_balancing_loss_func

__all__ = ["ExpertMLPs", "MoE", "RouterBase", "RouterSinkhorn", "RouterTopK", "load_balancing_loss_func"]
