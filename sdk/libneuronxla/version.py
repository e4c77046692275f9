from localneuron.frontends.libneuronxla import supported_clients
from localneuron.versions import LIBNEURONXLA as __version__

__all__ = ["__version__", "supported_clients"]
