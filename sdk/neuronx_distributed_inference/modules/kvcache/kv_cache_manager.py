from localneuron.libraries.nxdi.base_model import KVCacheManager

__all__ = ["KVCacheManager"]
