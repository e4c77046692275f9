from localneuron.frontends.libneuronxla import supported_clients
from localneuron.targets import releases as _releases

__all__ = ["__version__", "supported_clients"]

__version__ = _releases.selected().libneuronxla
