"""The variables of the monitors and the profiler."""

from localneuron.settings.declare import ignored, switch

RT_INSPECT_ENABLE = switch("NEURON_RT_INSPECT_ENABLE", "No effect but a warning: profiling is not built.")
for _name in (
    "NEURON_RT_INSPECT_OUTPUT_DIR",
    "NEURON_RT_INSPECT_SYSTEM_PROFILE",
    "NEURON_RT_INSPECT_DEVICE_PROFILE",
    "NEURON_RT_INSPECT_EVENT_FILTER_NC",
    "NEURON_RT_INSPECT_EVENT_FILTER_TYPE",
    "NEURON_RT_INSPECT_DURATION_NSEC",
    "NEURON_RT_INSPECT_START_OFFSET_NSEC",
    "NEURON_RT_ENABLE_DGE_NOTIFICATIONS",
    "NEURON_PROFILE",
):
    ignored(_name, "profiling is not built")
ignored("NEURON_PROCESS_TAG", "the monitors that show it are not built")
