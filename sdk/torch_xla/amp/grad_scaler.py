from localneuron.frontends.torch.xla.amp import GradScaler

__all__ = ["GradScaler"]
