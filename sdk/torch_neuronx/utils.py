from localneuron.frontends.torch.inference.placement import get_platform_target

__all__ = ["get_platform_target"]
