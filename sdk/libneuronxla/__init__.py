from libneuronxla import neuron_cc_cache, neuron_cc_wrapper, version
from libneuronxla.neuron_cc_cache import CacheUrl, create_compile_cache
from libneuronxla.neuron_cc_wrapper import neuron_xla_compile, neuron_xla_wlo_compile
from libneuronxla.version import __version__, supported_clients
from localneuron.frontends.libneuronxla import configure_environment
from localneuron.observe.snapshots import register_hlo_snapshot_callback

__all__ = [
    "CacheUrl",
    "__version__",
    "configure_environment",
    "create_compile_cache",
    "neuron_cc_cache",
    "neuron_cc_wrapper",
    "neuron_xla_compile",
    "neuron_xla_wlo_compile",
    "register_hlo_snapshot_callback",
    "supported_clients",
    "version",
]
