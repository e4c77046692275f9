"""The variables of Inf1's front ends."""

from localneuron.settings.declare import free_text, switch

SUBGRAPH_INFO = switch(
    "SUBGRAPH_INFO", "`mx_neuron.compile` leaves each sub-graph's files in a hidden folder of its `work_dir`."
)
USE_TORCH_XLA = free_text(
    "USE_TORCH_XLA",
    "0 or 1",
    "Read by transformers and accelerate as they are imported. Unset, importing `torch_neuron` alone makes "
    "it 0, so that they stay on the CPU.",
)
