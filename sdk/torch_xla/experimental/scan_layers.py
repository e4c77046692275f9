from localneuron.frontends.torch.unbuilt import scan_layers

__all__ = ["scan_layers"]
