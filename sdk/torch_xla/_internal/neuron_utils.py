from localneuron.frontends.torch.xla.visible_cores import get_visible_cores_list, remap_visible_cores

__all__ = ["get_visible_cores_list", "remap_visible_cores"]
