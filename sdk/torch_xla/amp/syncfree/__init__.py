from localneuron.frontends.torch.xla.amp import SGD, Adam, AdamW
from torch_xla.amp.syncfree import adam, adamw, sgd

__all__ = ["SGD", "Adam", "AdamW", "adam", "adamw", "sgd"]
