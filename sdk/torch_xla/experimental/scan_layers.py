from localneuron.frontends.torch.xla.unbuilt import scan_layers

__all__ = ["scan_layers"]
