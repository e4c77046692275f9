# On this device a changing rate or step count never makes a new graph, so the plain optimizer serves.
from torch.optim import AdamW

__all__ = ["AdamW"]
