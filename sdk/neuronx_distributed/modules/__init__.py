from neuronx_distributed.modules import lora, qkv_linear

__all__ = ["lora", "qkv_linear"]
