from localneuron.frontends.torch.xla.unbuilt import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
