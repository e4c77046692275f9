from localneuron.frontends.torch.custom_operators import load, load_library

__all__ = ["load", "load_library"]
