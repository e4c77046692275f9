"""The variables of the libraries that serve language models."""

from localneuron.settings.declare import free_text, ignored, optional, switch

COMPILE_WORK_DIR = free_text(
    "BASE_COMPILE_WORK_DIR",
    "a folder",
    "NxD Inference leaves each graph's HLO and NEFF here. Unset, nowhere.",
)
HANDLE_SPECIAL_SCALAR = switch("XLA_HANDLE_SPECIAL_SCALAR", "NxD Inference needs it for `f8e4m3`.")
ignored("XLA_DENSE_GATHER_FACTOR", "a gather is always recorded as a gather")
ignored("NEURON_COMPILED_ARTIFACTS", "only vLLM reads it. Pass that folder to `load`")

_ONE_INSTANCE = "since transformers-neuronx on several instances is not built."
RANK_ID = optional("NEURON_RANK_ID", 0, 4095, f"Above 0 it raises, {_ONE_INSTANCE}")
LOCAL_TP = optional("NEURON_LOCAL_TP", 1, 4096, f"Below `tp_degree` it raises, {_ONE_INSTANCE}")
PP_STAGES = optional("NEURON_PP_STAGES", 1, 4096, f"Above 1 it raises, {_ONE_INSTANCE}")
ignored("CPU_COMM_ID", "only the pipeline stages of transformers-neuronx use it")
