"""AWS Neuron without the hardware. Importing this package loads no framework."""

from localneuron.versions import LOCALNEURON as __version__

__all__ = ["__version__"]
