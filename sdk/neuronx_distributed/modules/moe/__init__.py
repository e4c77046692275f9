from localneuron.libraries.nxd.unbuilt import (
    ExpertMLPs,
    MoE,
    RouterSinkhorn,
    RouterTopK,
    load_balancing_loss_func,
)

__all__ = ["ExpertMLPs", "MoE", "RouterSinkhorn", "RouterTopK", "load_balancing_loss_func"]
