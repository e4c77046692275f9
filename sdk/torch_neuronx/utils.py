from localneuron.frontends.torch.inference.platform import get_platform_target

__all__ = ["get_platform_target"]
