from torch_neuronx.optim.adamw import AdamW

__all__ = ["AdamW"]
