from localneuron.libraries.nxd.qkv import GQAQKVColumnParallelLinear

__all__ = ["GQAQKVColumnParallelLinear"]
