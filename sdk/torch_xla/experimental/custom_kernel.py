from localneuron.frontends.torch.unbuilt import flash_attention

__all__ = ["flash_attention"]
