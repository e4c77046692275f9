from localneuron.frontends.torch.unbuilt import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
