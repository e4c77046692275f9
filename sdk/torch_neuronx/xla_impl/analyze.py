from localneuron.frontends.torch.inference.analyze import analyze

__all__ = ["analyze"]
