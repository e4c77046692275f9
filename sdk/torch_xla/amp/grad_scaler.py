from localneuron.frontends.torch.training.amp import GradScaler

__all__ = ["GradScaler"]
