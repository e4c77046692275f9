from localneuron.frontends.torch.xla.amp import AdamW

__all__ = ["AdamW"]
