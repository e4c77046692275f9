"""`torch.neuron`. transformers and accelerate take it for the module of a newer `neuron` device."""

from localneuron.targets import releases as _releases
from torch_neuron import (
    DataParallel,
    Optimization,
    analyze_model,
    experimental,
    get_supported_operations,
    trace,
)

__version__ = _releases.selected().torch_neuron


def is_available() -> bool:
    """There is no `neuron` device. `torch_neuron.is_available` says whether the instance is an Inf1."""
    return False


def device_count() -> int:
    return 0


__all__ = [
    "DataParallel",
    "Optimization",
    "__version__",
    "analyze_model",
    "device_count",
    "experimental",
    "get_supported_operations",
    "is_available",
    "trace",
]
