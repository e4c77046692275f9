from localneuron.frontends.jax.plugin import nki_call
from localneuron.targets import releases as _releases

__all__ = ["__version__", "nki_call"]

__version__ = _releases.selected().jax_neuronx
