from localneuron.frontends.torch.training.syncfree import AdamW

__all__ = ["AdamW"]
