from localneuron.frontends.nki.kernel import baremetal, benchmark, jit, profile, simulate_kernel
from localneuron.frontends.nki.kernel import traced as trace
from localneuron.frontends.nki.language.creation import tile_size
from localneuron.frontends.nki.typing import tensor
from neuronxcc.nki import compiler, isa, language, typing

__all__ = [
    "baremetal",
    "benchmark",
    "compiler",
    "isa",
    "jit",
    "language",
    "profile",
    "simulate_kernel",
    "tensor",
    "tile_size",
    "trace",
    "typing",
]
