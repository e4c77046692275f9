from localneuron.libraries.nxd.routing import load_balancing_loss_func

__all__ = ["load_balancing_loss_func"]
