from localneuron.frontends.torch.xla.world import get_visible_cores_list, remap_visible_cores

__all__ = ["get_visible_cores_list", "remap_visible_cores"]
