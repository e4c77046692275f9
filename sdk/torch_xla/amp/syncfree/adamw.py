from localneuron.frontends.torch.xla.syncfree import AdamW

__all__ = ["AdamW"]
