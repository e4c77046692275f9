from neuronx_distributed.modules import qkv_linear

__all__ = ["qkv_linear"]
