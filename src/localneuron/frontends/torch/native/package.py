"""The names of the native `torch_neuronx` package."""

from localneuron.frontends.torch.native import devices, memory
from localneuron.frontends.torch.native import module as neuron
from localneuron.frontends.torch.native.compile.nki_kernels import nki_op, wrap_nki
from localneuron.frontends.torch.native.devices import (
    current_device,
    device,
    device_count,
    get_device_name,
    get_device_properties,
    synchronize,
)
from localneuron.frontends.torch.native.devices import is_initialized as is_neuron_runtime_initialized
from localneuron.frontends.torch.native.memory import *  # noqa: F403
from localneuron.frontends.torch.native.memory import memory_stats_as_nested_dict
from localneuron.frontends.torch.native.profiling import NeuronConfig, NeuronProfiler, ProfileMode
from localneuron.frontends.torch.native.streams import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    set_stream,
    stream,
)
from localneuron.frontends.torch.native.tracking import (
    clear_op_tracking,
    get_concatenated_op_execution_counts,
    get_concatenated_ops,
    get_concatenation_profiles,
    get_concatenation_status,
    get_executed_ops,
    get_fallback_ops,
)

__all__ = [
    "Event",
    "NeuronConfig",
    "NeuronProfiler",
    "ProfileMode",
    "Stream",
    "StreamContext",
    "clear_op_tracking",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "get_concatenated_op_execution_counts",
    "get_concatenated_ops",
    "get_concatenation_profiles",
    "get_concatenation_status",
    "get_device_name",
    "get_device_properties",
    "get_executed_ops",
    "get_fallback_ops",
    "is_neuron_runtime_initialized",
    "memory_stats_as_nested_dict",
    "neuron",
    "nki_op",
    "set_device",
    "set_stream",
    "stream",
    "synchronize",
    "wrap_nki",
]
__all__ += memory.__all__


def set_device(device: int) -> None:
    if not isinstance(device, int):
        raise TypeError(f"Expected an int, but got: {type(device).__name__}")
    devices.set_device(device)
