from localneuron.libraries.nxd.optimizers import get_param_groups_by_weight_decay

__all__ = ["get_param_groups_by_weight_decay"]
