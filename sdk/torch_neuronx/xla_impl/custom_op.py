from localneuron.frontends.torch.unbuilt import load, load_library

__all__ = ["load", "load_library"]
