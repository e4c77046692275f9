from localneuron.frontends.libneuronxla import CacheUrl, CompileCache, create_compile_cache

__all__ = ["CacheUrl", "CompileCache", "create_compile_cache"]
