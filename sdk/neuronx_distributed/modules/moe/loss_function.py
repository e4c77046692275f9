from localneuron.libraries.nxd.unbuilt import load_balancing_loss_func

__all__ = ["load_balancing_loss_func"]
