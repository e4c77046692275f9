from localneuron.frontends.torch.xla.unbuilt import all_reduce

__all__ = ["all_reduce"]
