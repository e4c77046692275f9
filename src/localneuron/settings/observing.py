"""The variables of the monitors and the profiler."""

from localneuron.settings.declare import (
    Setting,
    boolean,
    count,
    free_text,
    ignored,
    index_ranges,
    optional,
    switch,
    whole,
)

# The manual spells several events in two ways.
EVENT_ALIASES = {
    "model_load": "nrt_load",
    "model_unload": "nrt_unload",
    "runtime_execute": "nrt_execute",
    "tensor_read": "nrt_tensor_read",
    "tensor_write": "nrt_tensor_write",
    "device_exec": "nc_exec_running",
}
_EVENTS = {
    *("hardware", "software", "cc_exec", "cc_running", "numerical_err", *EVENT_ALIASES.values()),
    *("cc_exec_barrier", "nrt_model_switch", "timestamp_sync_point", "hw_notify"),  # These never happen here.
}


def event_names(text: str) -> tuple[str, ...]:
    words = tuple(word.strip() for word in text.split(","))
    for name in (word.removeprefix("^") for word in words):
        if EVENT_ALIASES.get(name, name) not in _EVENTS:
            raise ValueError(f"{name!r} is none of {', '.join(sorted(_EVENTS))}")
    return words


def _device_mode(text: str) -> str:
    if text.lower() in ("model", "session"):
        return text.lower()
    return "model" if boolean(text) else ""


_INSPECT = "NEURON_RT_INSPECT_"

PROCESS_TAG = free_text(
    "NEURON_PROCESS_TAG", "text, cut to 255 characters", "Names the process in the monitors. Unset, its PID."
)
RT_INSPECT_ENABLE = switch(f"{_INSPECT}ENABLE", "Capture a profile from the moment the runtime starts.")
RT_INSPECT_OUTPUT_DIR = Setting(f"{_INSPECT}OUTPUT_DIR", str, "a folder", "./output", "Unset, `./output`.")
RT_INSPECT_SYSTEM = Setting(
    f"{_INSPECT}SYSTEM_PROFILE", boolean, "0 or 1", True, "Capture the calls to the runtime. Unset, 1."
)
RT_INSPECT_DEVICE = Setting(
    f"{_INSPECT}DEVICE_PROFILE",
    _device_mode,
    "0, 1, model or session",
    "",
    "Keep each NEFF, and an NTFF for each of its cores. With `session`, a core has one NTFF of all its work.",
)
RT_INSPECT_CPU = Setting(f"{_INSPECT}CPU_UTIL", boolean, "0 or 1", True, "Sample the host's CPUs. Unset, 1.")
RT_INSPECT_MEMORY = Setting(f"{_INSPECT}HOST_MEMORY", boolean, "0 or 1", True, "Sample its memory. Unset, 1.")
RT_INSPECT_EVENTS_PER_CORE = optional(
    f"{_INSPECT}SYS_TRACE_MAX_EVENTS_PER_NC",
    1,
    2**31,
    "Keep so many of each core's latest events, in place of a process's first `LOCALNEURON_TRACE_EVENTS`.",
)
ignored(f"{_INSPECT}PRECACHE_ENABLE", "a model's first execution is always captured")
RT_INSPECT_CORES: Setting[tuple[range, ...] | None] = Setting(
    f"{_INSPECT}EVENT_FILTER_NC", index_ranges, "a list such as 0,2 or 0-3", None, "Profile only these cores."
)
RT_INSPECT_TYPES: Setting[tuple[str, ...]] = Setting(
    f"{_INSPECT}EVENT_FILTER_TYPE",
    event_names,
    "a list of events, hardware and software, with ^ before any to leave out",
    (),
    "Capture only these events.",
)
RT_INSPECT_DURATION = Setting(
    f"{_INSPECT}DURATION_NSEC", whole, "nanoseconds", 0, "Capture for so long, on the host's clock."
)
RT_INSPECT_OFFSET = Setting(f"{_INSPECT}START_OFFSET_NSEC", whole, "nanoseconds", 0, "Capture after so long.")
RT_INSPECT_MAX_EVENTS = count(
    "LOCALNEURON_TRACE_EVENTS", 1, 2**26, 2**18, "The events in a process's profile; later ones are dropped."
)
PROFILE = free_text("NEURON_PROFILE", "a folder", "Capture device profiles there.")
ignored("NEURON_RT_ENABLE_DGE_NOTIFICATIONS", "every profile has its DMA rows")
