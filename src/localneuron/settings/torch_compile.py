"""The variables of `torch.compile` and `torch.profiler` on the `neuron` device."""

from localneuron.settings.declare import (
    Setting,
    boolean,
    free_text,
    ignored,
    index_ranges,
    one_of,
    positive,
    switch,
)


def _words(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


DISABLE_FALLBACK = Setting(
    "TORCH_NEURONX_DISABLE_FALLBACK_EXECUTION",
    boolean,
    "0 or 1",
    True,
    "With 0, a compiled graph that fails runs in eager mode.",
)
DISABLE_CPU_AUTOCOPY = switch(
    "TORCH_NEURONX_DYNAMO_DISABLE_CPU_AUTOCOPY", "Refuse a compiled graph's CPU inputs, and do not copy them."
)
RETAIN_DEVICE = switch(
    "TORCH_NEURONX_RETAIN_DEVICE_MODE", "Return the results of a graph of CPU tensors to the CPU."
)
COMPILE_ONLY = switch("TORCH_NEURONX_COMPILE_ONLY", "Compiled graphs fill the cache, and return zeros.")

NEFF_CACHE_DIR = free_text(
    "TORCH_NEURONX_NEFF_CACHE_DIR", "a folder", "The cache of `torch.compile`. Unset, `/tmp/neff_cache`."
)
NEFF_DISABLE_CACHE = switch("TORCH_NEURONX_NEFF_DISABLE_CACHE", "Neither read nor write that cache.")
ignored("TORCH_NEURONX_HLO_CACHE_DIR", "a graph's HLO is kept with its NEFF")
ignored("TORCH_NEURONX_HLO_CACHE", "a graph's HLO is kept with its NEFF")
ignored("TORCH_NEURONX_NEFF_LOCAL_CACHE_DIR", "a graph's lock is kept with its NEFF")
ignored("TORCH_NEURONX_NEFF_CACHE_LOCK_TIMEOUT", "a lock ends with its holder, or after ten minutes")
ignored("TORCH_NEURONX_NEFF_KEY_FROM_HLO", "an entry of another localneuron is always compiled again")
ENABLE_NKI_SDPA = Setting(
    "TORCH_NEURONX_ENABLE_NKI_SDPA", boolean, "0 or 1", True, "With 0, attention always holds all its scores."
)

PRESERVE_ARTIFACTS = switch(
    "TORCH_NEURONX_PRESERVE_COMPILATION_ARTIFACTS", "Keep each graph's FX text, StableHLO, NEFF and log."
)
DEBUG_DIR = Setting(
    "TORCH_NEURONX_DEBUG_DIR", str, "a folder", "/tmp/neuron_backend", "Where those are kept."
)
ignored("TORCH_NEURONX_DYNAMO_TENSOR_DUMPS", "a graph's inputs and outputs are not dumped")
METRIC_TABLES = Setting[tuple[str, ...]](
    "TORCH_NEURONX_ENABLED_METRIC_TABLES",
    _words,
    "a list of tables",
    (),
    "With `graph_stats`, the records of `get_dynamo_metrics` are written as CSV at exit.",
)
METRICS_DIR = Setting("TORCH_NEURONX_METRICS_DIR", str, "a folder", "/tmp", "Where that table is written.")

PROFILE_MODE_NAMES = "device", "runtime", "cpu_util", "host_memory"
PROFILE_BY_DEFAULT = Setting(
    "TORCH_NEURONX_PROFILE_DEFAULT_SESSION",
    boolean,
    "0 or 1",
    True,
    "With 0, `torch.profiler` records the device only if it is given a `NeuronConfig`.",
)
PROFILE_MODES = Setting[tuple[str, ...]](
    "TORCH_NEURONX_PROFILE_MODES",
    lambda text: tuple(map(one_of(*PROFILE_MODE_NAMES), _words(text))),
    f"a list of {', '.join(PROFILE_MODE_NAMES)}",
    PROFILE_MODE_NAMES[1:],
    "What that default session captures.",
)
PROFILE_RANKS = Setting[tuple[range, ...]](
    "TORCH_NEURONX_PROFILE_RANKS", index_ranges, "a list of ranks", (range(1),), "The ranks that start it."
)
PROFILE_CORES = Setting[tuple[range, ...]](
    "TORCH_NEURONX_PROFILE_CAPTURE_NC", index_ranges, "a list of cores", (range(2),), "The cores it follows."
)
PROFILE_MAX_EVENTS = Setting(
    "TORCH_NEURONX_PROFILE_MAX_EVENTS_PER_NC", positive, "a number", 10_000_000, "Its events for each core."
)
PROFILE_OUTPUT_DIR = Setting(
    "TORCH_NEURONX_PROFILE_OUTPUT_DIR", str, "a folder", "neuron_profile", "Where it is written."
)
