from torch_neuronx.distributed import fsdp_mics

__all__ = ["fsdp_mics"]
