"""The variables of the libraries that serve language models."""

from localneuron.settings.declare import free_text, ignored, optional, switch

COMPILE_WORK_DIR = free_text(
    "BASE_COMPILE_WORK_DIR",
    "a folder",
    "NxD Inference leaves each graph's HLO and NEFF here. Unset, nowhere.",
)
HANDLE_SPECIAL_SCALAR = switch("XLA_HANDLE_SPECIAL_SCALAR", "NxD Inference needs it for `f8e4m3`.")
ignored("XLA_DENSE_GATHER_FACTOR", "a gather is always recorded as a gather")
ignored("NEURON_COMPILED_ARTIFACTS", "vLLM's plugin reads it, and passes that folder to `load`")

RANK_ID = optional("NEURON_RANK_ID", 0, 4095, "This node's number, for transformers-neuronx on several.")
LOCAL_TP = optional(
    "NEURON_LOCAL_TP", 1, 4096, "How many of a transformers-neuronx model's ranks each node has."
)
PP_STAGES = optional(
    "NEURON_PP_STAGES",
    1,
    4096,
    "Above 1 it raises, since transformers-neuronx's pipeline stages are not built.",
)
ignored("CPU_COMM_ID", "only the pipeline stages of transformers-neuronx use it")
for _name in "CONTEXT_LENGTH_BUCKETS TOKEN_GEN_BUCKETS QUANT_DTYPE SEND_IP RECV_IP".split():
    ignored(f"NEURON_{_name}", "only an older Neuron backend of vLLM reads it")
