from localneuron.frontends.torch.inference.support import analyze

__all__ = ["analyze"]
