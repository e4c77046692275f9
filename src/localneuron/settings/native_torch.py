"""The variables of native PyTorch's `neuron` device."""

from localneuron.settings.declare import Setting, boolean, one_of, positive, switch

_INT64_MODES = "native", "native_strict", "packed", "cpu_bounce", "cpu_fallback"

INT64_MODE = Setting(
    "TORCH_NEURONX_INT64_MODE",
    lambda text: one_of(*_INT64_MODES)(text.lower()),
    f"one of {', '.join(_INT64_MODES)}",
    "native",
    "Which eager operators keep all 64 bits of an integer, which keep the low 32, and which run on the CPU.",
)
CHECK_INT64_OVERFLOW = switch(
    "TORCH_NEURONX_PACKED_INT64_CHECK_OVERFLOW", "In the mode `packed`, raise on an operand beyond int32."
)
FALLBACK_ONLY_FOR_UNIMPLEMENTED = switch(
    "TORCH_NEURONX_FALLBACK_ONLY_FOR_UNIMPLEMENTED_OPS",
    "Raise the error of an eager operator that the compiler refuses, where it would run on the CPU.",
)
ALLOCATOR_CONFIG = Setting(
    "TORCH_NEURONX_SEGMENT_ALLOCATOR_CONFIG",
    str,
    "a list of key=bytes",
    "",
    "The sizes of the caching allocator's blocks and segments.",
)
OOM_RECOVERY = Setting(
    "NEURON_OOM_RECOVERY_ENABLED",
    boolean,
    "0 or 1",
    True,
    "With 0, the caching allocator raises without first freeing its unused segments.",
)
ENABLE_STREAMS = Setting(
    "TORCH_NEURONX_ENABLE_STREAMS",
    lambda text: one_of("0", "1")(text) == "1",
    "0 or 1",
    True,
    "Only checked: streams run in program order here.",
)
ENABLE_HOST_CC = Setting(
    "TORCH_NEURONX_ENABLE_HOST_CC",
    lambda text: one_of("0", "1")(text) == "1",
    "0 or 1",
    False,
    "Lets collectives overlap on other streams. It needs streams.",
)
DRY_WORKERS = Setting(
    "LOCALNEURON_DRY_WORKERS",
    positive,
    "a number of workers",
    4,
    "The most workers that `torchrun` starts on a node under `check --dry` with native PyTorch. Of more, "
    "only the first and the last run.",
)
DRY_SAMPLED = switch("LOCALNEURON_DRY_SAMPLED", "Set in those two workers.")
CONCATENATION = switch("TORCH_NEURONX_ENABLE_CONCATENATION", "Fuses eager operators. It is ignored.")
MODULE_AUTO_COMPILE = switch(
    "TORCH_NEURONX_MODULE_AUTO_COMPILE",
    "Compiles modules by itself. It is ignored.",
)
METRICS_ENABLED = switch("TORCH_NEURONX_METRICS_ENABLED", "Collect `torch_neuronx.metrics` from the start.")
NUMA_PIN = Setting("NEURON_NUMA_PIN", boolean, "0 or 1", True, "Only reported: no thread is pinned here.")
