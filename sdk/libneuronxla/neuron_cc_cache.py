from localneuron.frontends.libneuronxla import CacheUrl, CompileCache, create_compile_cache
from localneuron.frontends.libneuronxla import CompileCache as CompileCacheFs
from localneuron.frontends.libneuronxla import CompileCache as CompileCacheS3

__all__ = ["CacheUrl", "CompileCache", "CompileCacheFs", "CompileCacheS3", "create_compile_cache"]
