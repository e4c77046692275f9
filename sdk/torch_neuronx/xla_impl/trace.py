from localneuron.frontends.torch.inference.placement import (
    async_load,
    dynamic_batch,
    lazy_load,
    move_trace_to_device,
)
from localneuron.frontends.torch.inference.weights import replace_weights
from localneuron.frontends.torch.trace import trace
from localneuron.frontends.torch.xla.unbuilt import (
    HloArtifacts,
    NeffArtifacts,
    generate_neff,
    hlo_compile,
    setup_compiler_dirs,
)

__all__ = [
    "HloArtifacts",
    "NeffArtifacts",
    "async_load",
    "dynamic_batch",
    "generate_neff",
    "hlo_compile",
    "lazy_load",
    "move_trace_to_device",
    "replace_weights",
    "setup_compiler_dirs",
    "trace",
]
