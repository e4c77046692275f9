"""The variables of NxD Core and NxD Training."""

from localneuron.settings.declare import switch

CPU_MODE = switch("NXD_CPU_MODE", "NxD Core runs eagerly on the CPU, over a gloo process group.")
COMPILE = switch("COMPILE", "NxD Training only compiles its graphs, with `neuron_parallel_compile`.")
